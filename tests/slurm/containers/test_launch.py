"""Steps outside a container, and container logic that needs no installed runtime."""

import os
import subprocess

import pytest

from orchestrator.model.plan import ContainerMount, ContainerSpec, Step
from orchestrator.model.prepared import PreparedArtifacts, PreparedImage
from orchestrator.model.records import replace
from orchestrator.model.site import SiteSettings
from orchestrator.slurm.containers.launch import build_cleanup_argv, build_step_command, find_startup_error
from orchestrator.slurm.containers.runtime import ContainerError, build_removal_argv
from orchestrator.slurm.containers.sharing import share_containers
from tests.support.image_cache import build_image_plan

STEP = Step(name="worker", role="decode", nodes=(0,), argv=("true",), log="log")
PREPARED = PreparedArtifacts(images={"main": PreparedImage(path="/main.sqsh", digest="sha256:1")})


def build_command(step, **site):
    return build_step_command(
        step, site=SiteSettings(python="python3", **site), prepared=PREPARED, tag="1-1", secrets={}
    )


def run_step(step, **site):
    command = build_command(step, runtime="none", **site)
    with subprocess.Popen(command.argv, env=os.environ | command.env, stdout=subprocess.PIPE, text=True) as process:
        return process, process.communicate()[0]


def test_the_command_replaces_the_shell_after_the_preamble_and_gets_literal_arguments():
    script = 'echo $$ "$1" $FROM_PREAMBLE; printenv PATH odd.name'
    step = replace(
        STEP,
        argv=("bash", "-c", script, "name", "$(id); `id`"),
        env={"PATH": "/usr/bin:/bin", "BASE": "b", "odd.name": "kept"},
        preamble=("export FROM_PREAMBLE=$BASE # a comment",),
    )
    process, stdout = run_step(step, path=("/our tools",))
    assert stdout == f"{process.pid} $(id); `id` b\n/our tools:/usr/bin:/bin\nkept\n"


def test_an_inherited_variable_overrides_the_submitters_but_not_the_steps_or_the_images(monkeypatch):
    monkeypatch.setenv("A", "submitter")
    step = replace(STEP, argv=("printenv", "A", "B"), env={"B": "step"}, inherited_env=dict.fromkeys("AB", "recipe"))
    assert run_step(step)[1].split() == ["recipe", "step"]

    prepared = PreparedArtifacts(images={"main": replace(PREPARED.images["main"], env={"A": "image"})})
    step, site = replace(step, container=ContainerSpec(image="main")), SiteSettings(python="python3", runtime="pyxis")
    assert (
        build_step_command(step, site=site, prepared=prepared, tag="1-1", secrets={}).env["SLURMSERVE_SET_A"] == "image"
    )


def test_the_clusters_path_comes_first_in_a_login_shell(tmp_path, monkeypatch):
    (tmp_path / ".bash_profile").write_text("PATH=/usr/bin:/bin")
    monkeypatch.setenv("HOME", str(tmp_path))
    _, stdout = run_step(replace(STEP, argv=("bash", "-lc", "# a comment\necho $PATH")), path=("/our tools",))
    assert stdout.splitlines()[-1] == "/our tools:/usr/bin:/bin"


def test_pyxis_cleanup_ignores_the_jobs_enroot_paths_and_reports_a_failed_removal(tmp_path):
    (tmp_path / "enroot").write_text(
        f"""#!/bin/sh
cd "${{ENROOT_DATA_PATH:-{tmp_path}/site}}"
if [ "$1" = list ]; then ls; else rmdir "$3"; fi"""
    )
    (tmp_path / "enroot").chmod(0o755)
    busy, idle = "pyxis_slurmserve-7-1-0123456789ab", "pyxis_7_slurmserve-7-0123456789ab"
    foreign = ["pyxis_my-slurmserve-7-1-0123456789ab", "slurmserve-7-notes"]
    for name in (f"{busy}/file", idle, f"slurmserve-7-x86_64-{'0' * 32}", *foreign):
        (tmp_path / "site" / name).mkdir(parents=True)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "ENROOT_DATA_PATH": str(tmp_path)}

    assert subprocess.run(build_cleanup_argv("pyxis", "7"), env=env).returncode == 1
    assert set(os.listdir(tmp_path / "site")) == {busy, *foreign}


def test_a_failing_preamble_ends_the_step():
    process, stdout = run_step(replace(STEP, argv=("echo", "ran"), preamble=("(exit 4)",)))
    assert (process.returncode, stdout) == (4, "")
    assert find_startup_error("none", 4, "") is build_cleanup_argv("none", "1") is None


def test_refuses_a_container_without_a_runtime_and_a_mount_that_cannot_be_written():
    with pytest.raises(ContainerError, match="no container runtime"):
        build_command(replace(STEP, container=ContainerSpec(image="main")), runtime="none")
    container = ContainerSpec(image="main", mounts=(ContainerMount(source="/a,/etc", target="/b"),))
    with pytest.raises(ContainerError, match="comma"):
        build_command(replace(STEP, container=container))


def test_a_slurm_without_pyxis_is_named(lab):
    command = build_command(replace(STEP, container=ContainerSpec(image="main")))
    result = lab.run_command("srun", *command.srun_options, *command.argv, check=False)
    assert find_startup_error("pyxis", result.returncode, result.stderr) == "this Slurm has no Pyxis plugin"


def test_a_step_waits_for_the_container_of_each_of_its_nodes():
    container_step = replace(STEP, container=ContainerSpec(image="main"))
    steps = (
        replace(container_step, nodes=(0, 1)),
        replace(container_step, name="frontend", nodes=(1,)),
        replace(STEP, name="etcd"),
    )
    shared = {step.name: step for step in share_containers(build_image_plan(steps=steps)).steps}

    def get_awaited_nodes(name):
        return [shared[creator].nodes for creator in shared[name].after]

    assert len(shared) == 5
    assert [get_awaited_nodes(name) for name in ("worker", "frontend", "etcd")] == [[(0,), (1,)], [(1,)], []]


@pytest.mark.parametrize("fake_gpus", [False, True])
def test_gpus_are_passed_into_the_container_unless_they_are_fake(fake_gpus):
    step = replace(STEP, gpus=(0,), container=ContainerSpec(image="main"), env={"NVIDIA_IMEX_CHANNELS": "0"})

    pyxis = build_command(step, runtime="pyxis", fake_gpus=fake_gpus)
    apptainer = build_command(step, runtime="apptainer", fake_gpus=fake_gpus)

    assert pyxis.env["NVIDIA_IMEX_CHANNELS"] == "0"
    assert pyxis.env.get("NVIDIA_VISIBLE_DEVICES") == ("void" if fake_gpus else None)
    assert ("--nv" in " ".join(apptainer.argv).split()) != fake_gpus


def test_container_removal_continues_after_sigterm(tmp_path):
    name = "pyxis_slurmserve-7-1-0123456789ab"
    (tmp_path / name).mkdir()
    remove_command = """sh -c 'kill -TERM 0; rmdir "$0"' "$name\""""
    argv = build_removal_argv("7", list_command="ls", remove_command=remove_command)

    subprocess.run(argv, cwd=tmp_path, start_new_session=True, check=True)

    assert not (tmp_path / name).exists()


def test_a_steps_variables_override_the_clusters_preamble_which_sees_them_with_the_command():
    cluster_preamble = 'export CACHE=cluster KEPT=cluster; echo "$BASH_EXECUTION_STRING"'
    step = replace(
        STEP,
        argv=("printenv", "CACHE", "KEPT", "DERIVED"),
        env={"CACHE": "recipe $(id)"},
        preamble=("unset ABSENT", cluster_preamble, 'export DERIVED="$CACHE/step"'),
    )

    _, stdout = run_step(step, bash_preamble=cluster_preamble)

    assert stdout.splitlines() == [
        "export CACHE=recipe $(id) && exec printenv CACHE KEPT DERIVED",
        "recipe $(id)",
        "cluster",
        "recipe $(id)/step",
    ]
