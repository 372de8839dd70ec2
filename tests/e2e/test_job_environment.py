"""A healthy job tolerates its shell's variables, other jobs and a suspension. A disturbed point is invalid."""

import os
import resource
import signal
import socket
import time
from pathlib import Path

import pytest
import yaml

from tests.engines.test_sglang import find_scheduler_pid
from tests.support import light_dynamo
from tests.support.engines import submit_on_engine, wait_for_endpoint, wait_for_job
from tests.support.image_cache import ImageCacheHarness
from tests.support.images import (
    build_layer,
    build_python_layer,
    build_shell_layer,
    find_runtime_bin,
    get_site_packages,
    write_squash_file,
)
from tests.support.jobs import read_process_env, replace_benchmark, submit_recipe, write_light_cluster
from tests.support.wait import wait_until

ONE_NODE = {
    "resources": {"gpus_per_node": 2},
    "roles": {"prefill": {"gpus": 1}, "decode": {"nodes": "colocate", "gpus": 1}},
    "sbatch_directives": {"mem": "1G"},
}
SLOW_POINTS = {"benchmark": {"concurrencies": [1, 2], "osl": 200, "random_range_ratio": 1.0}}


def build_custom_layer(command):
    return replace_benchmark({"type": "custom", "command": command})


def wait_for_measuring(job):
    return job.wait_for_report(lambda report: report["current"] and report["current"]["stage"] == "measuring")


def test_a_job_ignores_the_proxies_and_slurm_options_of_its_shell(lab, tmp_path, tokenizer_dir):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        proxy = f"http://127.0.0.1:{silent_proxy.getsockname()[1]}"
        env = {
            **dict.fromkeys(("http_proxy", "https_proxy", "HTTPS_PROXY"), proxy),
            "NO_PROXY": "intranet.example",
            "SLURM_LABELIO": "1",
            "SLURM_STDOUTMODE": "none",
            "SLURM_MPI_TYPE": "no-such-plugin",
            "SRUN_CPUS_PER_TASK": "9999",
            "SBATCH_EXPORT": "NONE",
            "SBATCH_GRES": "no-such-gres:1",
            "SLURM_JOB_ID": "4242",
            "SLURM_NTASKS": "64",
        }
        lab.run_cli("status")  # The daemon starts in a clean shell.
        request = "import os, urllib.request as r; r.urlopen(os.environ['SLURMSERVE_URL'] + '/health', timeout=20)"
        python = lab.run_command("which", "python3").stdout.strip()
        overrides = build_custom_layer(f'{python} -c "{request}" && echo "$no_proxy $https_proxy"')
        local_model = {"model": {"path": str(tokenizer_dir)}}
        job = submit_recipe(lab, tmp_path, overrides, local_model, cluster=write_light_cluster(lab, tmp_path), env=env)
        status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    no_proxy, https_proxy = (job.attempt_directory / "logs/benchmark.out").read_text().split()[-2:]
    assert {"intranet.example", "localhost", *status["attempts"][0]["nodes"]} <= set(no_proxy.split(","))
    assert https_proxy == proxy


def test_a_job_does_not_inherit_the_daemons_memlock_limit(lab, tmp_path):
    lab.run_cli("status")
    daemon_pid = lab.run_json("daemon", "status")[0]["pid"]
    _, hard_limit = resource.prlimit(daemon_pid, resource.RLIMIT_MEMLOCK)
    resource.prlimit(daemon_pid, resource.RLIMIT_MEMLOCK, (4096, hard_limit))
    overrides = build_custom_layer("ulimit -Sl; ulimit -Hl")
    job = submit_recipe(lab, tmp_path, overrides, cluster=write_light_cluster(lab, tmp_path))

    job.wait_for_end()

    soft_kib, hard_kib = (job.attempt_directory / "logs/benchmark.out").read_text().split()[-2:]
    assert soft_kib == hard_kib != "4"


def test_jobs_that_share_a_node_get_their_own_public_port_and_gpus(make_lab, tmp_path):
    lab = make_lab(1, rootless=False)
    cluster = write_light_cluster(lab, tmp_path)
    cluster.write_text(cluster.read_text() + "visible_devices_env: HIP_VISIBLE_DEVICES\n")
    holder = submit_recipe(lab, tmp_path, ONE_NODE, replace_benchmark({"type": "manual"}), cluster=cluster)
    assert holder.wait_for_report(lambda report: report["phase"] == "running")["endpoint"].endswith(":8000")

    gate = tmp_path / "gate"
    overrides = build_custom_layer(f"curl -f $SLURMSERVE_URL/health && until [ -e {gate} ]; do sleep 0.1; done")
    movable = submit_recipe(lab, tmp_path, ONE_NODE, overrides, cluster=cluster)
    assert not movable.wait_for_traffic()["endpoint"].endswith(":8000")
    worker_env = read_process_env(movable.list_pids("decode-0")[0])
    gate.touch()
    status = movable.wait_for_end()
    assert (status["state"], len(status["attempts"])) == ("succeeded", 1), status["cause"]
    assert worker_env["HIP_VISIBLE_DEVICES"] == "3"
    assert "ROCR_VISIBLE_DEVICES" not in worker_env

    pinned = submit_recipe(
        lab, tmp_path, ONE_NODE, build_custom_layer("curl -f localhost:8000/health"), cluster=cluster
    )
    wait_until(lambda: any(attempt["cause"] for attempt in pinned.get_status()["attempts"]))
    assert not list(pinned.directory.glob("attempts/*/logs/benchmark.out")), "it would reach the other job"
    lab.run_cli("cancel", holder.id)
    assert pinned.wait_for_end()["state"] == "succeeded"


@pytest.mark.parametrize(("lease_s", "suspended_s", "bring_up_count"), [(7200, 3, 1), (10, 20, 2)])
def test_a_suspended_point_is_measured_again(lab, tmp_path, lease_s, suspended_s, bring_up_count):
    """Dynamo's workers exit when their etcd leases have expired."""
    flushable_engine = {"speedup_ratio": 1, "enable_prefix_caching": False}
    overrides = {"engine": flushable_engine, "policy": {"restarts_in_allocation": 0}}
    job = submit_recipe(lab, tmp_path, SLOW_POINTS, overrides, {"environment": {"ETCD_LEASE_TTL": str(lease_s)}})
    report = wait_for_measuring(job)

    lab.run_command("scontrol", "suspend", report["slurm_job_id"])
    time.sleep(suspended_s)
    resumed_at = time.time()
    lab.run_command("scontrol", "resume", report["slurm_job_id"])

    status = job.wait_for_end()
    assert (status["state"], len(status["attempts"])) == ("succeeded", 1), status["cause"]
    points = {point["point"]: point for point in status["points"]}
    assert [point["verdict"] for point in points.values()] == ["valid", "valid"]
    assert points[report["current"]["point"]]["started_at"] > resumed_at
    assert status["account"]["bring_ups"] == bring_up_count


@pytest.mark.parametrize(("step", "duration_s"), [("decode-0", 0.5), ("frontend-0", 2)])
def test_a_short_stop_invalidates_only_its_own_point(lab, tmp_path, step, duration_s):
    job = submit_recipe(lab, tmp_path, SLOW_POINTS, cluster=write_light_cluster(lab, tmp_path))
    stopped_point = wait_for_measuring(job)["current"]["point"]

    job.send_signal(step, signal.SIGSTOP)
    time.sleep(duration_s)
    job.send_signal(step, signal.SIGCONT)

    status = job.wait_for_end()
    [invalid] = [point for point in status["points"] if point["verdict"] != "valid"]
    assert (status["state"], len(status["points"]), invalid["point"]) == ("failed", 2, stopped_point)
    assert f"{step} was stopped" in invalid["reasons"][0]


def test_a_crash_that_the_setup_script_tolerates_does_not_end_the_job(lab, tmp_path):
    (script := tmp_path / "setup.sh").write_text(
        "(echo 'Fatal Python error: Illegal instruction' >&2; exit 132) || echo 'no AVX-512'\nsleep 1\n"
    )
    cluster = write_light_cluster(lab, tmp_path)
    cluster.write_text(cluster.read_text().replace(str(lab.cluster_file.parent / "configs"), str(tmp_path)))
    job = submit_recipe(lab, tmp_path, {"setup_script": script.name}, cluster=cluster)

    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    assert "Fatal Python error" in Path(job.get_step("decode-0")["log"]).read_text()


def test_a_commands_full_disk_marks_no_node_as_suspect(lab, tmp_path):
    overrides = build_custom_layer("echo 'OSError: [Errno 28] No space left on device' >&2; exit 1")
    job = submit_recipe(lab, tmp_path, overrides, cluster=write_light_cluster(lab, tmp_path))

    cause = job.wait_for_end()["cause"]

    assert (cause["rule"], cause["suspect_nodes"]) == ("disk-full", [])


def test_a_command_that_hangs_without_traffic_times_out(lab, tmp_path):
    gate = tmp_path / "gate"
    overrides = build_custom_layer(f"for i in $(seq 24); do echo working; sleep 0.5; done; touch {gate}; sleep 1000")
    job = submit_recipe(
        lab, tmp_path, overrides, {"policy": {"silence_s": 8}}, cluster=write_light_cluster(lab, tmp_path)
    )

    cause = job.wait_for_end()["cause"]

    assert (cause["code"], cause["step"]) == ("stalled", "benchmark")
    assert gate.exists(), "a command that logs is making progress"


def test_one_container_copy_serves_every_bring_up_of_an_allocation(lab, tmp_path):
    """A dead job's copy is removed first, and a start that times out on the rootfs lock is repeated."""
    cache = ImageCacheHarness(tmp_path)
    (wrapper := cache.shims / "apptainer").write_text(f"""#!/bin/sh
case $SLURMSERVE_STEP in */decode-0) mkdir {tmp_path}/lock-timeout 2>/dev/null &&
    {{ echo 'FATAL:   Could not acquire rootfs lock' >&2; exit 255; }} ;; esac
exec {find_runtime_bin("apptainer")}/apptainer "$@"
""")
    wrapper.chmod(0o755)
    stand_in = Path(light_dynamo.__file__).read_text()
    files = {"etc/environment": "PATH=/usr/local/bin:/bin\n"}
    for module in ("mocker", "frontend"):
        # The stand-in reads its module from the arguments, where `python -m` does not leave it.
        prologue = f"import sys; sys.argv[1:1] = ['-m', 'dynamo.{module}']"
        files[f"{get_site_packages()}/dynamo/{module}.py"] = f"{prologue}\n{stand_in}"
    support_directory = Path(light_dynamo.__file__).parent
    for path in (support_directory / "stand_in_engine.py", *support_directory.glob("recorded_replies/*.*")):
        files[f"{get_site_packages()}/tests/support/{path.relative_to(support_directory)}"] = path.read_text()
    image = write_squash_file(tmp_path / "engine.sqsh", build_shell_layer(), build_python_layer(), build_layer(files))
    cluster = cache.write_lab_profile(
        lab,
        containers={"engine": str(image)},
        path=cache.keys["path"] + yaml.safe_load(lab.cluster_file.read_text())["path"],
    )
    (tmp_path / "configs/setup.sh").write_text("echo ran >> /logs/setup-runs")
    copies = Path(cache.env["APPTAINER_TMPDIR"])
    for node in lab.nodes:
        (copies / f"slurmserve-999999-apptainer-{os.getuid()}-{node}").mkdir()
    overrides = {
        "model": {"container": "engine"},
        "roles": {"decode": {"nodes": "colocate"}},
        "setup_script": "setup.sh",
        "policy": {"restarts_in_allocation": 0},
    }
    job = submit_recipe(lab, tmp_path, SLOW_POINTS, overrides, cluster=cluster, env=cache.runtime_env)
    report = wait_for_measuring(job)
    assert not list(copies.glob(f"slurmserve-999999-*-{report['nodes'][0]}"))

    for action in ("suspend", "resume"):
        lab.run_command("scontrol", action, report["slurm_job_id"])

    status = job.wait_for_end()
    assert (status["state"], status["account"]["bring_ups"]) == ("succeeded", 2), status["cause"]
    assert (job.attempt_directory / "logs/setup-runs").read_text() == "ran\n"
    assert sum("rootfs lock" in event["message"] for event in job.read_events()) == 1


@pytest.mark.slow
def test_real_sglang_starts_behind_a_proxy_and_its_stopped_scheduler_is_noticed(sglang_lab, tmp_path):
    """SGLang's warm-up and KV bootstrap obey `http_proxy`, and its scheduler overwrites its environment."""
    gate = tmp_path / "gate"
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        proxy = f"http://127.0.0.1:{silent_proxy.getsockname()[1]}"
        job = submit_on_engine(
            sglang_lab,
            tmp_path,
            build_custom_layer(f"until [ -e {gate} ]; do sleep 0.1; done"),
            {"environment": {"http_proxy": proxy}},
        )
        wait_for_endpoint(job)
        wait_for_measuring(job)
        wait_until(lambda: job.list_pids("benchmark"))
        scheduler_pid = find_scheduler_pid(job, "decode-0")

        os.kill(scheduler_pid, signal.SIGSTOP)
        time.sleep(2)
        os.kill(scheduler_pid, signal.SIGCONT)
        gate.touch()

        [point] = wait_for_job(job)["points"]

    assert point["verdict"] == "invalid"
    assert [reason.partition(" (")[0] for reason in point["reasons"]] == ["decode-0 was stopped"]
