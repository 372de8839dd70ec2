"""One contract for every container runtime, on real Slurm."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.model.containers import DYNAMO_WHEEL_VARIABLE, PREPARE_STEP
from orchestrator.model.plan import BenchmarkPlan, BenchmarkPoint, ContainerMount, ContainerSpec, Step
from orchestrator.model.prepared import PreparedArtifacts, PreparedImage, PreparedModel
from orchestrator.model.records import replace
from orchestrator.model.site import SiteSettings
from orchestrator.slurm.containers.launch import (
    build_cleanup_argv,
    build_step_command,
    find_startup_error,
    format_container_tag,
)
from orchestrator.slurm.containers.sharing import identify_container, share_containers
from tests.support.image_cache import build_image_plan
from tests.support.images import (
    RUNTIMES,
    build_layer,
    build_plugstack,
    build_shell_layer,
    create_private_env,
    find_runtime_bin,
    write_squash_file,
)
from tests.support.lab import start_lab
from tests.support.wait import wait_until

pytestmark = pytest.mark.lab

IMAGE_ENV = {"PATH": "/bin", "OF_IMAGE": "image", "CONTESTED": "image"}


class NodeHarness:
    """An allocation of one node, in which steps run as the supervisor runs them."""

    def __init__(self, lab, runtime, image, directory):
        self.lab, self.runtime, self.directory = lab, runtime, directory
        self.env = {**lab.env, **create_private_env(directory)}
        self.job = self.allocate_job()
        self.tag = f"{self.job}-1"
        self.site = SiteSettings(
            python=sys.executable, runtime=runtime, path=(str(find_runtime_bin(runtime)),), fake_gpus=True
        )
        env = IMAGE_ENV if runtime == "apptainer" else {}
        self.image = PreparedImage(path=str(image), digest="file:1", env=env, workdir="/srv")

    def allocate_job(self):
        granted = self.lab.run_command("salloc", "--no-shell", "-N1", "-n8", "--gres=gpu:8").stderr
        return re.search(r"allocation (\d+)", granted)[1]

    def start_step(self, step, *, env=None, secrets=None, **prepared):
        prepared = PreparedArtifacts(**{"images": {"main": self.image}, **prepared})
        command = build_step_command(step, site=self.site, prepared=prepared, tag=self.tag, secrets=secrets or {})
        return subprocess.Popen(
            [
                "srun",
                f"--jobid={self.job}",
                "--overlap",
                f"--ntasks={step.tasks}",
                *command.srun_options,
                *command.argv,
            ],
            env={**self.env, **(env or {}), **command.env},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_step(self, step, *, status=0, **options):
        process = self.start_step(step, **options)
        out, err = process.communicate(timeout=200)
        assert status is None or process.returncode == status, out + err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def remove_containers(self, tag):
        self.lab.run_command(
            "srun", f"--jobid={self.job}", "--overlap", *build_cleanup_argv(self.runtime, tag), env=self.env
        )


def build_step(script, *, name="worker", mounts=(), workdir=None, setup=None, **fields):
    container = ContainerSpec(image="main", mounts=mounts, workdir=workdir, setup_script=setup)
    fields = {"role": "decode", "nodes": (0,), "log": "log", "container": container, **fields}
    return Step(name=name, argv=("bash", "-c", script), **fields)


def build_shared_plan(*steps, client=None):
    points = (BenchmarkPoint(name="p", step=client),) if client else ()
    plan = replace(build_image_plan(steps=steps), benchmark=BenchmarkPlan(type="custom", node=0, points=points))
    return share_containers(plan)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    files = {
        "etc/environment": "".join(f"{name}={value}\n" for name, value in IMAGE_ENV.items()),
        "etc/rc": 'cd "/srv" && unset OLDPWD || exit 1\n[ -s /etc/rc.local ] && . /etc/rc.local\nexec false\n',
    }
    return write_squash_file(tmp_path_factory.mktemp("image") / "shell.sqsh", build_shell_layer(), build_layer(files))


@pytest.fixture(scope="module", params=RUNTIMES)
def cluster(request, tmp_path_factory):
    programs = find_runtime_bin(request.param)
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "pyxis":
            patch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
        with start_lab(2, plugstack=build_plugstack(request.param, tmp_path_factory.mktemp("plugin"))) as lab:
            yield lab, request.param


@pytest.fixture
def node(cluster, image, tmp_path):
    node = NodeHarness(*cluster, image, tmp_path)
    yield node
    node.lab.run_command("scancel", node.job)


def test_the_recipes_variables_override_the_images_the_submitters_and_slurms(node):
    special_text = "two words, 'quotes' \"too\" $HOME `id` \\n\nsecond line"
    recipe_env = {"CONTESTED": "recipe", "CUDA_VISIBLE_DEVICES": "2,3", "AWKWARD": special_text, "EMPTY": ""}
    recipe_env |= {"PATH": "/opt/engine:/bin", "SLURM_CONF": "/not/for/srun"}
    names = [*recipe_env, "OF_IMAGE", "OF_SUBMITTER", "ETCD_AUTH_PASSWORD"]
    submitter = dict.fromkeys(("CONTESTED", "OF_IMAGE", "OF_SUBMITTER"), "submitter")

    result = node.run_step(
        build_step(f"printenv -0 {' '.join(names)}; ! env | grep SLURMSERVE_SET", env=recipe_env),
        env=submitter,
        secrets={"ETCD_AUTH_PASSWORD": "planted-secret"},
    )

    assert result.stdout.split("\0") == [*recipe_env.values(), "image", "submitter", "planted-secret", ""]
    assert not re.search("planted-secret|two words", " ".join(result.args))


def test_only_mounted_directories_and_files_are_visible(node):
    logs, model, outside = (node.directory / name for name in ("the logs", "model", "outside"))
    for directory in (logs, model, outside):
        directory.mkdir()
    (model / "config.json").write_text("weights\n")
    (node.directory / "home" / "private").touch()
    mounts = (
        ContainerMount(source=str(logs), target="/logs"),
        ContainerMount(source=str(model), target="/model", read_only=True),
        ContainerMount(source=str(model / "config.json"), target="/deep/er/file"),
    )
    script = f"""set -e; cat /model/config.json /deep/er/file; echo $PWD > out
        touch /model/new 2>/dev/null || echo read-only; ls {outside} ~/private 2>/dev/null || echo hidden"""

    result = node.run_step(build_step(script, mounts=mounts, workdir="/logs"))

    assert result.stdout.split() == ["weights", "weights", "read-only", "hidden"]
    assert (logs / "out").read_text() == "/logs\n"


def test_starts_in_the_images_workdir_on_a_temporary_writable_root(node):
    script = "set -e; test ! -e /made; mkdir -p ~/.cache; touch /made ~/.cache/x /tmp/x; echo $PWD"
    assert [node.run_step(build_step(script)).stdout for _ in range(2)] == ["/srv\n"] * 2


def test_a_downloaded_model_is_found_by_its_id_and_by_its_path(node):
    hub = node.directory / "hub"
    hub.mkdir()
    (hub / "blob").write_text("tokens")
    result = node.run_step(build_step("cat $HF_HUB_CACHE/blob; echo $HF_HUB_OFFLINE"), model_cache=str(hub))
    assert result.stdout == "tokens\n"


def test_a_hub_snapshot_is_readable_at_model(node):
    blobs, snapshot = node.directory / "repository/blobs", node.directory / "repository/snapshots/abc"
    for directory in (blobs, snapshot):
        directory.mkdir(parents=True)
    (blobs / "123").write_text("content")
    (snapshot / "config.json").symlink_to("../../blobs/123")
    mounts = (ContainerMount(source=str(snapshot), target="/model"),)

    assert node.run_step(build_step("cat /model/config.json", mounts=mounts)).stdout == "content"


def test_a_draft_model_is_mounted_without_a_main_model_from_the_hub(node):
    snapshot = node.directory / "hub/snapshots/1"
    snapshot.mkdir(parents=True)
    (node.directory / "hub/blob").write_text("draft weights")
    (snapshot / "weights").symlink_to("../../blob")
    draft = PreparedModel(source="hf:a/b", revision="1", path=str(snapshot), cache=str(node.directory / "hub"))
    assert node.run_step(build_step(f"cat {snapshot}/weights"), extra_models=(draft,)).stdout == "draft weights"


def test_a_worker_of_a_derived_image_has_the_home_directory_of_the_build(node):
    derived = replace(node.image, base_digest="file:0", dynamo="1.6.1")
    assert node.run_step(build_step("echo ~; touch ~/cache"), images={"main": derived}).stdout == "/root\n"


def test_the_command_gets_slurms_term_and_keeps_its_files_while_it_stops(node):
    running = node.start_step(
        build_step(
            "trap 'sleep 0.3; /bin/id >/dev/null && echo stopping; exit 7' TERM; echo up; while :; do sleep 0.05; done"
        )
    )
    assert running.stdout.readline() == "up\n"
    step_id = wait_until(lambda: node.lab.run_command("squeue", "-hs", "-j", node.job, "-o", "%i").stdout.strip())
    node.lab.run_command("scancel", "--signal=TERM", step_id, check=False)
    out, err = running.communicate(timeout=100)
    assert (out, running.returncode) == ("stopping\n", 7), err


@pytest.mark.parametrize("fault", ["missing image", "truncated image", "missing mount", "missing directory"])
def test_a_startup_error_is_distinguished_from_a_failing_command(node, fault):
    missing_path, failing, image = str(node.directory / "nowhere"), build_step("true"), node.image
    if fault == "truncated image":
        shutil.copy(image.path, missing_path)
        os.truncate(missing_path, os.path.getsize(missing_path) // 2)
    if fault.endswith("image"):
        image = replace(image, path=missing_path)
    elif fault == "missing mount":
        failing = build_step("true", mounts=(ContainerMount(source=missing_path, target="/m"),))
    else:
        failing = build_step("true", workdir=missing_path)

    result = node.run_step(failing, status=None, images={"main": image})

    assert result.returncode != 0
    assert "nowhere" in find_startup_error(node.runtime, result.returncode, result.stderr), result.stderr


@pytest.mark.parametrize("status", [1, 255])
def test_a_failing_command_keeps_its_status_and_is_not_blamed_on_the_container(node, status):
    result = node.run_step(build_step(f"echo 'FATAL: the engine gave up' >&2; exit {status}"), status=status)
    assert find_startup_error(node.runtime, status, result.stderr) is None


def test_setup_runs_once_for_all_steps_and_ranks_of_a_node(node):
    configs = node.directory / "configs"
    (configs / "patches").mkdir(parents=True)
    (configs / "patches" / "fix.sh").write_text(
        "echo $FLAVOUR $(id -u) >> /configs/runs; echo patched > /bin/patch; echo built > /tmp/b; echo warm > ~/w"
    )
    mount = ContainerMount(source=str(configs), target="/configs")
    consumers = [
        build_step(
            f"cat /bin/patch /tmp/b ~/w; ls /own-{name} >/dev/null",
            name=name,
            mounts=(mount, ContainerMount(source=str(configs), target=f"/own-{name}")),
            setup="/configs/fix.sh",
            env={"FLAVOUR": name},
            **fields,
        )
        for name, fields in (("frontend", {}), ("prefill", {"worker": 0, "tasks": 2}), ("decode", {"worker": 0}))
    ]

    creator, *consumers = build_shared_plan(*consumers).steps
    node.run_step(creator)
    with ThreadPoolExecutor() as pool:
        outputs = [sorted(set(result.stdout.split())) for result in pool.map(node.run_step, consumers)]

    assert [consumer.after for consumer in consumers] == [(creator.name,)] * 3
    assert outputs == [["built", "patched", "warm"]] * 3
    assert (configs / "runs").read_text() == "prefill 0\n"


def test_a_failing_setup_script_fails_its_step_and_a_missing_one_warns(node):
    (node.directory / "bad.sh").write_text("exit 9")
    mounts = (ContainerMount(source=str(node.directory), target="/configs"),)
    assert node.run_step(build_step("echo ran", mounts=mounts, setup="/configs/bad.sh"), status=9).stdout == ""
    result = node.run_step(build_step("echo ran", mounts=mounts, setup="/configs/none.sh"))
    assert result.stdout == "ran\n"
    assert "no setup script /configs/none.sh" in result.stderr


def test_a_benchmark_cannot_change_the_deployments_files(node):
    plan = build_shared_plan(build_step("test ! -e /installed"), client=build_step("touch /installed", role="client"))
    *creators, worker = plan.steps
    for each in (*creators, plan.benchmark.points[0].step, worker):
        node.run_step(each)


def test_removing_one_container_keeps_the_others_and_the_unpacked_image(node):
    (node.directory / "install.sh").write_text("touch /installed")
    image = {"images": {"main": replace(node.image, path=str(shutil.copy(node.image.path, node.directory / "a.sqsh")))}}
    options = {
        "mounts": (ContainerMount(source=str(node.directory), target="/configs"),),
        "setup": "/configs/install.sh",
    }
    plan = build_shared_plan(build_step("test -e /installed", **options), client=build_step("true", **options))
    *creators, worker = plan.steps
    for creator in creators:
        node.run_step(creator, **image)
    (node.directory / "a.sqsh").unlink()
    identity = identify_container(plan.benchmark.points[0].step.container, PreparedArtifacts(**image))
    tag = format_container_tag(node.tag, identity)
    assert list(node.directory.glob(f"*/*/*{tag}"))

    node.remove_containers(tag)

    assert not list(node.directory.glob(f"*/*/*{tag}"))
    node.run_step(worker, **image)


def test_a_benchmark_sees_what_its_preparation_wrote(node):
    prepare, command = (
        replace(step, container=replace(step.container, is_prepared=True))
        for step in (
            build_step("echo installed >/bin/client; echo tokenized >/tmp/data", name=PREPARE_STEP, role="client"),
            build_step("cat /bin/client /tmp/data", role="client"),
        )
    )
    benchmark = BenchmarkPlan(
        type="custom", node=0, points=(BenchmarkPoint(name="p", step=command),), prepare_step=prepare
    )
    plan = share_containers(replace(build_image_plan(steps=()), benchmark=benchmark))
    for step in (*plan.steps, plan.benchmark.prepare_step):
        node.run_step(step)

    assert node.run_step(plan.benchmark.points[0].step).stdout == "installed\ntokenized\n"


def test_a_dynamo_wheel_is_installed_after_the_setup_script_that_installs_python(node):
    # This `python3` prints its arguments, after a test that the script is mounted.
    (node.directory / "python.sh").write_text(
        """echo 'test -f "$1" && echo "$@" $DYNAMO_VERSION' >/bin/python3; chmod +x /bin/python3"""
    )
    mounts = (ContainerMount(source=str(node.directory), target="/configs"),)
    preamble = (f"export {DYNAMO_WHEEL_VARIABLE}=1.9.0",)

    result = node.run_step(build_step("echo ran", mounts=mounts, setup="/configs/python.sh", preamble=preamble))

    assert result.stdout == "/srtctl-runtime/dynamo_wheels.py install 1.9.0\nran\n"


def test_an_image_is_unpacked_once_and_no_named_container_stays(node):
    deleted_image = shutil.copy(node.image.path, node.directory / "gone.sqsh")
    images = {"main": replace(node.image, path=str(deleted_image))}
    creator, *consumers = build_shared_plan(build_step("true", name="a"), build_step("true", name="b")).steps
    node.run_step(creator, images=images)
    deleted_image.unlink()
    for consumer in consumers:
        node.run_step(consumer, images=images)

    data_directory = node.directory / ("xdg_data_home/enroot" if node.runtime == "pyxis" else "apptainer_tmpdir")
    (container_name,) = os.listdir(data_directory)
    other_job = node.allocate_job()
    kept_names = ["pyxis_theirs", container_name.replace(f"slurmserve-{node.job}-", f"slurmserve-{other_job}-")]
    for name in (*kept_names, container_name.replace(f"slurmserve-{node.job}-", "slurmserve-99999-")):
        (data_directory / name).mkdir()
    node.remove_containers(node.tag)
    node.lab.run_command("scancel", other_job)

    assert sorted(os.listdir(data_directory)) == sorted(kept_names)
