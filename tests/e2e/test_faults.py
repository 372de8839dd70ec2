"""What the supervisor does when a step, a node or the job itself fails."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support import light_dynamo
from tests.support.daemon_harness import create_script_recipe
from tests.support.jobs import (
    ENDLESS_POINT,
    LabJob,
    read_process_env,
    replace_benchmark,
    submit_recipe,
    write_cluster_with_programs,
    write_light_cluster,
)
from tests.support.wait import wait_until

TWO_DECODES = {"roles": {"decode": {"workers": 2}}}
SHORT_FROZEN_TIMEOUT = {"policy": {"frozen_s": 5}}
MANUAL = replace_benchmark({"type": "manual"})


def list_collected_results(job):
    return list(job.attempt_directory.glob("logs/*isl*osl*/results_concurrency_*.json"))


def install_fake_nvidia_smi(lab, directory, busy):
    """Return a cluster and the environment for a submission. `busy` is a bash condition on GPU `$i`."""
    tools = Path(light_dynamo.install(directory / "light"))
    (smi := directory / "smi").mkdir()
    (smi / "nvidia-smi").write_text(f"""#!/bin/bash
case $1 in
--query-gpu=*memory.used*) for i in 0 1 2 3 4 5 6 7; do
    echo "$i, GPU-$i, $([[ {busy} ]] && echo 70000 || echo 0), NVIDIA H100"; done ;;
--query-compute-apps=*) echo "GPU-2, 4242, sglang::scheduler" ;;
esac
""")
    (smi / "nvidia-smi").chmod(0o755)
    return write_cluster_with_programs(lab, directory, tools, fake_gpus=False), {"PATH": f"{smi}:{lab.env['PATH']}"}


def test_a_worker_that_dies_in_the_last_point_fails_the_job(lab, tmp_path):
    job = submit_recipe(lab, tmp_path, ENDLESS_POINT, TWO_DECODES)
    job.wait_for_traffic()
    wait_until(lambda: (account := job.get_status()["account"])["warm_up_s"] + account["measuring_s"])

    job.send_signal("decode-1", signal.SIGKILL)

    status = job.wait_for_end()
    assert status["state"] == "failed"
    assert (status["cause"]["step"], status["cause"]["role"]) == ("decode-1", "decode")
    assert [point["verdict"] for point in status["points"]] == ["invalid"]
    assert not list_collected_results(job)
    assert status["account"]["measuring_s"] == 0, "a lost point measured nothing"
    assert lab.list_slurm_jobs()[-1].state == "FAILED"


def test_a_worker_that_exits_with_0_fails_the_job(lab, tmp_path):
    job = submit_recipe(lab, tmp_path, MANUAL)
    job.wait_for_report(lambda report: report["phase"] == "running")

    job.send_signal("prefill-0", signal.SIGTERM)

    status = job.wait_for_end()
    assert (status["state"], status["cause"]["step"]) == ("failed", "prefill-0")


def test_a_worker_that_exits_during_bring_up_is_named_with_its_error(lab, tmp_path):
    layer = {"roles": {"decode": {"args": {"no-such-flag": 1}}}, "policy": {"waive": ["unknown-flag"]}}
    job = submit_recipe(lab, tmp_path, layer)

    cause = job.wait_for_end()["cause"]

    assert cause["step"] == "decode-0"
    assert "unrecognized arguments: --no-such-flag" in cause["text"]
    assert cause["text"].strip() in Path(cause["file"]).read_text().splitlines()[cause["line"] - 1]


def test_a_frozen_worker_is_detected_despite_a_long_lease_and_a_healthy_peer(lab, tmp_path):
    job = submit_recipe(
        lab, tmp_path, ENDLESS_POINT, TWO_DECODES, SHORT_FROZEN_TIMEOUT, {"environment": {"ETCD_LEASE_TTL": "7200"}}
    )
    job.wait_for_traffic()

    job.send_signal("decode-1", signal.SIGSTOP)

    cause = job.wait_for_end()["cause"]
    assert (cause["code"], cause["step"]) == ("worker_frozen", "decode-1")
    assert "state T" in (job.attempt_directory / "logs/stacks/decode-1.txt").read_text()


def test_an_unresponsive_worker_is_frozen_unless_it_uses_the_cpu(lab, tmp_path):
    layers = (MANUAL, TWO_DECODES, {"policy": {"frozen_s": 3}})
    job = submit_recipe(lab, tmp_path, *layers, cluster=write_light_cluster(lab, tmp_path))
    job.wait_for_report(lambda report: report["phase"] == "running")

    job.send_signal("decode-0", signal.SIGUSR2)
    job.wait_for_report(lambda _: "computed" in Path(job.get_step("decode-0")["log"]).read_text())
    job.send_signal("decode-1", signal.SIGUSR1)

    cause = job.wait_for_end()["cause"]
    assert (cause["code"], cause["step"]) == ("worker_frozen", "decode-1")
    assert "state S" in (job.attempt_directory / "logs/stacks/decode-1.txt").read_text()


def test_a_frozen_etcd_is_the_cause_of_a_workers_exit(lab, tmp_path):
    job = submit_recipe(
        lab,
        tmp_path,
        MANUAL,
        {"policy": {"frozen_s": 600, "restarts_in_allocation": 0, "max_attempts": 1}},
        cluster=write_light_cluster(lab, tmp_path),
    )
    job.wait_for_report(lambda report: report["phase"] == "running")

    job.send_signal("etcd", signal.SIGSTOP)
    job.send_signal("decode-0", signal.SIGKILL)

    cause = job.wait_for_end()["cause"]
    assert (cause["code"], cause["step"]) == ("step_frozen", "etcd")


def test_a_hung_first_completion_is_detected_though_the_workers_log_probes(lab, tmp_path):
    layer = {"frontend": {"env": {"LIGHT_HANG": "1"}}, "policy": {"stall_s": 3}}
    job = submit_recipe(lab, tmp_path, layer, cluster=write_light_cluster(lab, tmp_path))

    cause = job.wait_for_end()["cause"]

    assert cause["code"] == "not_ready"
    assert "the first completion" in cause["cause"]


def test_a_transient_failure_restarts_in_the_allocation_once_the_gpus_are_free(make_lab, tmp_path):
    """A killed engine holds its GPUs for a while. Here each node reports them busy at the second query."""
    lab = make_lab(2)
    cluster, env = install_fake_nvidia_smi(
        lab, tmp_path, f"$(echo >> {tmp_path}/$SLURMD_NODENAME.$i; wc -l < {tmp_path}/$SLURMD_NODENAME.$i) == 2"
    )
    dies = {"roles": {"decode": {"env": {"LIGHT_DIE_ONCE": str(tmp_path / "once")}}}}
    job = submit_recipe(lab, tmp_path, dies, cluster=cluster, env=env)

    status = job.wait_for_end()

    assert (status["state"], len(status["attempts"])) == ("succeeded", 1), status["cause"]
    assert "Address already in use" in next(job.attempt_directory.glob("earlier/1/*_decode_w0.out")).read_text()
    assert status["account"]["bring_ups"] == 2


def test_a_fatal_line_ends_bring_up_though_the_process_does_not_exit(lab, tmp_path):
    line = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    job = submit_recipe(
        lab,
        tmp_path,
        {"roles": {"prefill": {"env": {"LIGHT_PRINT": line}}}},
        cluster=write_light_cluster(lab, tmp_path),
    )

    cause = job.wait_for_end()["cause"]

    assert (cause["code"], cause["step"], cause["text"]) == ("fatal_log", "prefill-0", line)


def test_bring_up_times_out_only_without_progress(lab, tmp_path):
    roles = {"prefill": {"env": {"LIGHT_LOAD_S": "6"}}, "decode": {"env": {"LIGHT_PRINT": "initialising"}}}
    job = submit_recipe(
        lab, tmp_path, {"roles": roles, "policy": {"silence_s": 4}}, cluster=write_light_cluster(lab, tmp_path)
    )
    job.wait_for_report(lambda report: "decode-0" in report["waiting_for"] if report["phase"] else False)

    cause = job.wait_for_end()["cause"]

    assert (cause["code"], cause["step"]) == ("not_ready", "decode-0")
    phases = [event["message"] for event in job.read_events() if event["step"] == "prefill-0"]
    assert phases[-2:] == ["prefill-0 is loading", "prefill-0 is registered"]


def test_a_completion_that_bypasses_prefill_is_not_ready(lab, tmp_path):
    layer = {"frontend": {"env": {"LIGHT_DECODE_ALONE": "1"}}, "policy": {"stall_s": 2}}
    job = submit_recipe(lab, tmp_path, layer, cluster=write_light_cluster(lab, tmp_path))

    status = job.wait_for_end()

    assert status["cause"]["code"] == "not_ready"
    assert "decode answers alone" in status["cause"]["cause"]
    assert not status["points"]


def test_a_stalled_point_does_not_affect_the_other_points(lab, tmp_path):
    layer = {
        "frontend": {"env": {"LIGHT_STALL_AT": "6"}},
        "benchmark": {"concurrencies": [1, 8, 2], "osl": 40},
        "policy": {"stall_s": 4},
    }
    job = submit_recipe(lab, tmp_path, layer, cluster=write_light_cluster(lab, tmp_path))

    status = job.wait_for_end()

    assert (status["state"], status["cause"]["code"]) == ("failed", "stalled")
    assert {point["concurrency"]: point["verdict"] for point in status["points"]} == {
        1: "valid",
        8: "invalid",
        2: "valid",
    }
    assert len(status["attempts"]) == 1
    assert list(job.attempt_directory.glob("earlier/1/*_decode_w0.out"))


@pytest.mark.parametrize("anonymous", ["", "decode-1"])
def test_a_worker_restart_invalidates_the_current_point(lab, tmp_path, anonymous):
    """A worker may die before its registration has been attributed to it."""
    gate = tmp_path / "gate"
    layers = (
        replace_benchmark({"type": "custom", "command": f"until [ -e {gate} ]; do sleep 0.1; done"}),
        {"roles": {"decode": {"workers": 2, "restart": {"policy": "always", "backoff_seconds": 0}}}},
        {"environment": {"LIGHT_ANONYMOUS": anonymous}},
    )
    job = submit_recipe(lab, tmp_path, *layers, cluster=write_light_cluster(lab, tmp_path))
    job.wait_for_traffic()

    job.send_signal("decode-1", signal.SIGKILL)
    job.wait_for_report(
        lambda _: (job.get_step("decode-1")["restarts"], job.get_step("decode-1")["state"]) == (1, "ready")
    )
    gate.touch()

    [point] = job.wait_for_end()["points"]
    assert point["verdict"] == "invalid"
    assert "decode-1 restarted" in " ".join(point["reasons"])
    assert (
        json.loads((job.attempt_directory / "logs/worker_restarts.json").read_text())["restarts"][0]["worker"]
        == "decode-1"
    )


@pytest.mark.parametrize("fault", ["power_off", "isolate_node"])
def test_only_the_lost_node_is_reported_as_faulty(make_lab, tmp_path, fault):
    lab = make_lab(2, rootless=False)
    job = submit_recipe(lab, tmp_path, ENDLESS_POINT, SHORT_FROZEN_TIMEOUT)
    job.wait_for_traffic()
    [node] = job.get_step("decode-0")["nodes"]

    getattr(lab, fault)(node)

    lab.run_cli("wait", job.id, check=False)
    cause = job.get_status()["cause"]
    assert (cause["code"], cause["node"], cause["suspect_nodes"]) == ("node_failure", node, [node])


@pytest.mark.parametrize("ending", ["cancel", "scancel", "kill the supervisor"])
def test_nothing_outlives_the_job(lab, tmp_path, ending):
    escaping_command = ["bash", "-c", "trap '' TERM; (setsid sleep 1000 &); sleep 1000"]
    job = submit_recipe(
        lab,
        tmp_path,
        MANUAL,
        {"services": [{"name": "stray", "command": escaping_command}]},
        cluster=write_light_cluster(lab, tmp_path),
    )
    report = job.wait_for_report(lambda report: report["phase"] == "running")
    wait_until(lambda: len([pid for pid in job.list_pids() if lab.list_job_processes().get(pid) == "sleep 1000"]) == 2)
    data = lab.list_job_processes()[job.list_pids("etcd")[0]].split("--data-dir")[1][1:].split()[0]
    assert Path(data).exists()

    if ending == "cancel":
        lab.run_cli("cancel", job.id)
    elif ending == "scancel":
        lab.run_command("scancel", report["slurm_job_id"])
    else:
        os.kill(job.get_supervisor_pid(), signal.SIGKILL)

    assert job.wait_for_end()["state"] == ("failed" if ending == "kill the supervisor" else "cancelled")
    assert not Path(data).exists()


def test_near_the_time_limit_finished_points_are_kept(lab, tmp_path):
    layer = {"slurm": {"time_limit": "00:01:00"}, "benchmark": {"concurrencies": [1, 8], "osl": 40}}
    stalls = {"frontend": {"env": {"LIGHT_STALL_AT": "6"}}}
    # A limit cannot be less than a minute, but a running job's end can be moved to any second.
    (python := tmp_path / "python").write_text(f"""#!/bin/sh
[ "$3" = orchestrator.supervisor ] && scontrol update JobId=$SLURM_JOB_ID EndTime=now+20
exec {sys.executable} "$@"
""")
    python.chmod(0o755)
    cluster = write_cluster_with_programs(lab, tmp_path, light_dynamo.install(tmp_path / "light"), python=str(python))
    job = submit_recipe(lab, tmp_path, layer, stalls, cluster=cluster)
    unfinished = tmp_path / "unfinished.yaml"
    unfinished.write_text(json.dumps(create_script_recipe("exec sleep 600", slurm=layer["slurm"])))
    script = LabJob(lab, lab.run_json("submit", unfinished, "--cluster", cluster)[0]["job"])

    status = job.wait_for_end()

    assert script.wait_for_end()["cause"]["code"] == "time_limit", "a terminal service that is cut short is no success"
    assert (status["state"], status["cause"]["code"]) == ("failed", "time_limit")
    assert [point["verdict"] for point in status["points"]] == ["valid", "invalid"]
    assert job.read_report()["outcome"]["cause"]["code"] == "time_limit", "it stopped before Slurm signalled it"
    assert len(list_collected_results(job)) == 1


def test_a_busy_gpu_is_found_before_any_worker_starts(make_lab, tmp_path):
    lab = make_lab(2)
    cluster, env = install_fake_nvidia_smi(lab, tmp_path, f"$SLURMD_NODENAME$i == {lab.nodes[1]}2")
    job = submit_recipe(lab, tmp_path, cluster=cluster, env=env)

    cause = job.wait_for_end()["cause"]

    assert (cause["rule"], cause["suspect_nodes"], cause["retry"]) == ("node-gpus-idle", [lab.nodes[1]], "other-nodes")
    assert "sglang::scheduler (pid 4242)" in cause["cause"]
    assert job.get_step("decode-0")["started_at"] is None


def test_node_checks_and_bring_up_timeouts_start_after_the_host_setup(make_lab, tmp_path):
    lab, drained = make_lab(2), tmp_path / "drained"
    cluster, env = install_fake_nvidia_smi(lab, tmp_path, f"! -e {drained}")
    # The set-up is silent for longer than `silence_s`, and the GPUs are busy until it ends.
    layer = {"host_setup": {"commands": [f"sleep 8; touch {drained}"]}, "policy": {"silence_s": 6}}
    job = submit_recipe(lab, tmp_path, layer, cluster=cluster, env=env)

    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]


def test_a_step_sees_its_own_gpus_and_variables(lab, tmp_path):
    layer = {"roles": {"decode": {"workers": 2, "env": {"PLANTED": "$(false) 'x'"}}}}
    job = submit_recipe(lab, tmp_path, MANUAL, layer, cluster=write_light_cluster(lab, tmp_path))
    job.wait_for_report(lambda report: report["phase"] == "running")

    worker_envs = [read_process_env(job.list_pids(f"decode-{index}")[0]) for index in (0, 1)]
    lab.run_cli("cancel", job.id)
    job.wait_for_end()

    assert [env["CUDA_VISIBLE_DEVICES"] for env in worker_envs] == ["0,1,2,3", "4,5,6,7"]
    assert worker_envs[0]["PLANTED"] == "$(false) 'x'"


def test_a_step_that_slurm_refuses_after_its_restart_is_a_transient_failure(make_lab, tmp_path):
    lab = make_lab(2)
    gate = tmp_path / "gate"
    layer = {"host_setup": {"commands": [f"until [ -e {gate} ]; do sleep 0.05; done"]}}
    job = submit_recipe(
        lab, tmp_path, layer, {"policy": {"restarts_in_allocation": 0}}, cluster=write_light_cluster(lab, tmp_path)
    )
    job.wait_for_report(lambda _: job.get_step("client").get("started_at") and job.list_pids("client"))
    wait_until(lambda: sum(str(gate) in line and "srun" not in line for line in lab.list_job_processes().values()) >= 2)

    lab.restart_controller()
    gate.touch()

    lab.run_cli("wait", job.id, check=False)
    status = job.get_status()
    # Newer releases of Slurm start the step.
    assert status["state"] == "succeeded" or status["cause"]["retry"] == "same-nodes", status["cause"]


def test_a_restarted_worker_that_never_becomes_ready_ends_the_point(lab, tmp_path):
    (gate := tmp_path / "loaded").touch()
    layers = (
        replace_benchmark({"type": "custom", "command": "while sleep 0.5; do echo waiting; done"}),
        {"roles": {"decode": {"restart": {"policy": "always", "backoff_seconds": 0}}}},
        {"environment": {"LIGHT_LOAD_UNTIL": str(gate)}},
        {"health_check": {"max_attempts": 15, "interval_seconds": 1}},
    )
    job = submit_recipe(lab, tmp_path, *layers, cluster=write_light_cluster(lab, tmp_path))
    job.wait_for_traffic()

    gate.unlink()
    job.send_signal("decode-0", signal.SIGKILL)

    cause = job.wait_for_end()["cause"]
    assert (cause["code"], cause["step"]) == ("not_ready", "decode-0")
