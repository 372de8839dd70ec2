"""Evaluations, power and custom commands, through the daemon on the lab."""

import json
import socket
import sys

import pytest

from tests.support.jobs import (
    read_process_env,
    replace_benchmark,
    submit_recipe,
    write_cluster_with_programs,
    write_light_cluster,
)
from tests.support.stand_in_gpus import build_exporter_command, install_nvidia_driver
from tests.support.wait import wait_until

SYNTHETIC = {"environment": {"SGLANG_SIMULATE_ACC_LEN": "3"}}


def get_verdicts(status):
    return {point["point"]: point["verdict"] for point in status["points"]}


def test_a_prefix_sweep_is_measured_with_power_and_metrics(lab, tmp_path):
    sweep = {"type": "router", "isl": 1024, "osl": 8, "num_requests": 12, "concurrency": 1, "prefixes": 2}
    layers = (
        replace_benchmark(sweep | {"prefix_ratios": [0, 0.75]}),
        {"telemetry": {"enabled": True, "required": True}},
    )
    env = install_nvidia_driver(programs := tmp_path / "bin", lab.env)
    job = submit_recipe(lab, tmp_path, *layers, cluster=write_cluster_with_programs(lab, tmp_path, programs), env=env)

    status = job.wait_for_end()

    assert get_verdicts(status) == {"prefix-0": "valid", "prefix-0.75": "valid"}, status["cause"]
    shared = status["points"][1]["metrics"]
    assert shared["mean_gpu_watts"] == pytest.approx(200)
    assert shared["joules_per_token"] == pytest.approx(1600 * shared["duration"] / (12 * 8), rel=0.01)
    logs = job.attempt_directory / "logs"
    manifest = json.loads((logs / "power/manifest.json").read_text())
    assert (manifest["publication_valid"], len(manifest["window_validations"])) == (True, 2)
    assert "dynamo_frontend_requests_total" in (logs / "metrics/prefix-0/frontend-0.after.prom").read_text()


def test_an_exporter_runs_on_each_worker_node(lab, tmp_path):
    exporter = {"command": build_exporter_command()}
    telemetry = {"enabled": True, "required": True, "dcgm_exporter": exporter, "collect_interval_ms": 200}
    layers = replace_benchmark({"type": "custom", "command": "true"}), {"telemetry": telemetry}
    job = submit_recipe(lab, tmp_path, *layers, cluster=write_light_cluster(lab, tmp_path))

    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    metrics = status["points"][0]["metrics"]
    assert metrics["mean_gpu_watts"] == pytest.approx(90)
    assert metrics["prefill_gpu_joules"] == pytest.approx(metrics["gpu_joules"] / 2)


def test_no_worker_starts_unless_every_gpu_gives_its_required_power(lab, tmp_path):
    exporter = {"command": build_exporter_command(gpu_count=1)}
    telemetry = {"enabled": True, "required": True, "dcgm_exporter": exporter, "startup_timeout_seconds": 3}
    job = submit_recipe(lab, tmp_path, {"telemetry": telemetry}, cluster=write_light_cluster(lab, tmp_path))

    cause = job.wait_for_end()["cause"]

    assert cause["code"] == "telemetry" and "gave no power through the GPU exporter" in cause["cause"]
    assert not list(job.attempt_directory.glob("logs/*_w0.out"))


def test_dynamos_spans_and_the_nodes_metrics_are_saved_and_missing_sensors_fail_nothing(lab, tmp_path):
    layer = {
        "services": [{"name": "otel-collector", "type": "otel-collector"}],
        "observability": {"tachometer": {"default_exporters": True}},
        "telemetry": {"enabled": True, "cpu_power_exporter": {"source": "acpi"}},
        "environment": {"OTEL_BSP_SCHEDULE_DELAY": "100", "OTEL_BLRP_SCHEDULE_DELAY": "100"},
    }
    job = submit_recipe(lab, tmp_path, layer)

    status = job.wait_for_end()

    logs = job.attempt_directory / "logs"
    assert status["state"] == "succeeded", status["cause"]
    assert b"dynamo-frontend" in (logs / "otel/traces.pb").read_bytes()
    assert "node_cpu_seconds_total" in next(logs.glob("metrics/*/node-exporter.*.after.prom")).read_text()
    processes = "".join(path.read_text() for path in logs.glob("metrics/*/process-exporter.*.after.prom"))
    assert 'groupname="frontend-0:' in processes
    assert "CPU power is unknown" in " ".join(status["points"][0]["notes"])


def test_a_hot_gpu_invalidates_the_point_and_an_optional_exporters_taken_port_does_not_fail_it(lab, tmp_path):
    env = install_nvidia_driver(programs := tmp_path / "bin", lab.env, throttled_gpu=3, throttle_mask=0x20)
    service = {"name": "video", "nodes": 1, "command": ["sleep", "infinity"]}
    layer = {"roles": None, "engine": None, "frontend": {"type": "none"}, "services": [service]}
    wait = 'until [ -s "$SLURMSERVE_LOGS/gpu_clocks.csv" ]; do sleep 0.1; done'
    with socket.create_server(("", 0)) as listener:
        exporter = {"command": "false", "port": listener.getsockname()[1]}
        telemetry = {"telemetry": {"enabled": True, "dcgm_exporter": exporter, "request_timeout_seconds": 0.1}}
        layers = layer, replace_benchmark({"type": "custom", "command": wait}), telemetry
        cluster = write_cluster_with_programs(lab, tmp_path, programs)
        status = submit_recipe(lab, tmp_path, *layers, cluster=cluster, env=env).wait_for_end()

    [reason] = status["points"][0]["reasons"]
    assert reason.startswith("GPU 3 of ") and "slowed down for heat" in reason


@pytest.mark.parametrize("benchmark", [{"type": "manual"}, {"type": "custom", "command": "true"}])
@pytest.mark.parametrize("has_power", [True, False])
def test_a_job_of_services_samples_the_power_that_it_requires(lab, tmp_path, benchmark, has_power):
    exporter = {"command": build_exporter_command(gpu_count=8 if has_power else 7)}
    telemetry = {"enabled": True, "required": True, "dcgm_exporter": exporter, "collect_interval_ms": 200}
    wait = f"until [ -e {tmp_path}/gate ]; do sleep 0.1; done"
    service = {"name": "video", "nodes": 1, "command": ["sleep", "infinity"]}
    if benchmark["type"] == "manual":
        service |= {"command": ["sh", "-c", wait], "terminal": True}
    layer = {"roles": None, "engine": None, "frontend": {"type": "none"}, "services": [service]}
    timeout = {} if has_power else {"startup_timeout_seconds": 1}
    job = submit_recipe(lab, tmp_path, layer, replace_benchmark(benchmark), {"telemetry": telemetry | timeout})
    if has_power:
        wait_until(lambda: (job.attempt_directory / "logs/power/windows").exists())
        (tmp_path / "gate").touch()

    status = job.wait_for_end()

    assert (status["cause"] or {}).get("code") == (None if has_power else "telemetry")
    assert (job.attempt_directory / "logs/service_video.out").exists() == has_power
    if has_power:
        manifest = json.loads((job.attempt_directory / "logs/power/manifest.json").read_text())
        assert [device["assignments"][0]["worker_role"] for device in manifest["expected_devices"]] == ["video"] * 8
        assert len(manifest["observed_devices"]) == 8


def test_the_evaluation_runs_with_real_acceptance_and_its_threshold_fails_the_job(lab, tmp_path):
    seen, gate = tmp_path / "seen", tmp_path / "gate"
    result = json.dumps({"results": {"t": {"acc,none": 0.25}}, "configs": {}})
    wait = f"until [ -e {gate} ]; do sleep 0.1; done; echo '{result}' > $SLURMSERVE_LOGS/results.json"
    layers = (
        replace_benchmark({"type": "custom", "command": f"echo $RUN_EVAL > {seen}"}),
        {"post_eval": {"command": ["sh", "-c", wait]}, "policy": {"min_score": 0.5}},
    )
    env = {"RUN_EVAL": "true", "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "2"}
    job = submit_recipe(lab, tmp_path, SYNTHETIC, *layers, cluster=write_light_cluster(lab, tmp_path), env=env)

    job.wait_for_report(lambda report: report["current"] and report["current"]["point"] == "lm-eval")
    variables = {name for pid in job.list_pids("decode-0") for name in read_process_env(pid)}
    gate.touch()
    status = job.wait_for_end()

    assert "DYN_SYSTEM_PORT" in variables and not [name for name in variables if "_ACC" in name]
    assert seen.read_text() == "false\n"
    assert (status["state"], len(status["attempts"])) == ("failed", 1)
    assert "0.25, is below policy.min_score" in status["cause"]["cause"]
    assert list(job.attempt_directory.glob("earlier/synthetic/*_decode_w0.out"))
    labels = [
        json.loads(path.read_text())["provenance"]["labels"]
        for path in sorted(job.attempt_directory.glob("logs/points/*"))
    ]
    assert ["synthetic_acceptance" in each for each in labels] == [True, False]


def test_an_evaluation_that_hangs_after_the_benchmark_only_warns(lab, tmp_path):
    policy = {"point_deadline_s": 4}
    layers = (
        replace_benchmark({"type": "custom", "command": "true"}),
        {"post_eval": {"command": ["sleep", "600"]}, "policy": policy},
    )
    job = submit_recipe(lab, tmp_path, *layers, cluster=write_light_cluster(lab, tmp_path), env={"RUN_EVAL": "true"})

    status = job.wait_for_end()

    assert (status["state"], get_verdicts(status)) == ("succeeded", {"custom": "unverified", "lm-eval": "invalid"})
    assert "did not finish within 4 s" in status["points"][1]["reasons"][0]


IDLE_THEN_REQUEST_SCRIPT = """
import json, os, time, urllib.request as web
direct, env = web.build_opener(web.ProxyHandler({})), os.environ
for address in env["SRT_PREFILL_ENDPOINTS"], env["SRT_DECODE_ENDPOINTS"]:
    assert direct.open(f"http://{address}/metrics").status == 200
time.sleep(7)
print("was left alone", flush=True)
body = json.dumps({"model": env["SLURMSERVE_MODEL_NAME"], "prompt": [7] * 100000, "max_tokens": 1, "stream": True})
url = f"http://{env['SRT_FRONTEND_HOST']}:{env['SRT_FRONTEND_PORT']}/v1/completions"
direct.open(web.Request(url, body.encode(), {"Content-Type": "application/json"})).read()
"""


def test_the_watchdog_counts_only_while_a_commands_requests_are_in_flight(lab, tmp_path):
    (tmp_path / "client.py").write_text(IDLE_THEN_REQUEST_SCRIPT)
    command = replace_benchmark({"type": "custom", "command": f"{sys.executable} {tmp_path}/client.py"})
    # That prompt's prefill takes minutes, and the readiness check's a moment.
    slow = {"engine": {"speedup_ratio": 0.02}, "policy": {"stall_s": 5}}
    job = submit_recipe(lab, tmp_path, command, slow)

    status = job.wait_for_end()

    assert (status["state"], status["cause"]["code"]) == ("failed", "stalled")
    assert (job.attempt_directory / "logs/benchmark.out").read_text().startswith("was left alone")
