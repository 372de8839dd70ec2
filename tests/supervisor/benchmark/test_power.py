import csv
import json
import sys

import pytest

from orchestrator.host.source_commit import get_source_commit
from orchestrator.model.instruments import ExporterMapping, PowerExporterSpec, PowerSpec
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.deployment.gpu_power import GpuPowerReader
from tests.support.benchmark_context import LocalContext
from tests.support.scripted_server import create_planned_context, serve_replies

PAGE = "".join(
    f'DCGM_FI_DEV_POWER_USAGE{{gpu="{gpu}",UUID="GPU-{gpu}",modelName="H100, \\"x\\""}} {100 * (gpu + 1)}\n'
    for gpu in range(8)
)
TWO_GPUS = {"agg": {"nodes": 1, "workers": 1, "gpus": 2}}
# As sa-bench does under srt-slurm. Its window is the middle of its run, and SKEW sets its clock wrong.
CLIENT = """
import json, os, time
time.sleep(0.1); start = time.time() + float(os.environ.get("SKEW", 0)); time.sleep(0.1)
logs, name = os.environ["SLURMSERVE_LOGS"], "results_concurrency_1_gpus_2.json"
times = {"benchmark_start_time_unix": start, "benchmark_end_time_unix": start + 0.1, "duration": 0.1}
result = {"completed": 1, "total_output_tokens": 10, "total_input_tokens": 30, "max_concurrency": 1}
json.dump(result if "OMIT_TIMES" in os.environ else result | times, open(f"{logs}/{name}", "w"))
window = {"schema_version": 1, "benchmark_type": "custom", "result_path": name, "concurrency": 1, **times}
window |= {"status": "completed", "clock_source": "head_node_unix_clock"}
if directory := os.environ.get("SRT_MEASUREMENT_WINDOW_DIR"):
    json.dump(window, open(f"{directory}/{name}", "w"))
"""
AMD_EXPORTER = {
    "kind": "custom",
    "binary": "amd-exporter",
    "port": 19500,
    "command": "amd-exporter {port}",
    "gpu_labels": {"index": "gpu_id", "identity": "serial_number"},
    "gpu_metrics": {
        "power": {"metric": "gpu_power_usage", "scope": "socket"},
        "gpu_util": {"metric": "gpu_gfx_activity"},
        "temperature": {"metric": "gpu_junction_temperature"},
    },
    "gpu_extra_metrics": ["gpu_energy_consumed"],
}
AMD_PAGE = "".join(
    f'{metric}{{gpu_id="{gpu}",serial_number="S{gpu}"}} {value}\n'
    for gpu in range(8)
    for metric, value in {
        "gpu_power_usage": 100 * (gpu + 1),
        "gpu_gfx_activity": 65535 if gpu else 40,
        "gpu_junction_temperature": 60,
        "gpu_energy_consumed": 7,
    }.items()
)


def build_reading(uuid, watts=None, throttle_reasons=()):
    sensors = {"utilization_pct": 90, "temperature_c": 60, "clock_mhz": 1980, "memory_clock_mhz": 2619}
    return {"uuid": uuid, "power_w": watts, "throttle_reasons": list(throttle_reasons), **sensors}


def create_driver(readings):
    async def read_gpu_power(node):
        return readings

    return read_gpu_power


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def write_custom_benchmark(directory, concurrencies=(1,), **env):
    (directory / "client.py").write_text(CLIENT)
    return {
        "type": "custom",
        "command": f"{sys.executable} {directory}/client.py",
        "env": env,
        "concurrencies": list(concurrencies),
    }


async def run_with_exporter(directory, reply, *, env=None, concurrencies=(1,), readings=None, **telemetry):
    telemetry = {"enabled": True, "dcgm_exporter": {"binary": "dcgm-exporter"}, **telemetry}
    with serve_replies(reply) as (port, _):
        benchmark = write_custom_benchmark(directory, concurrencies, **env or {})
        context = create_planned_context(directory, port, roles=TWO_GPUS, benchmark=benchmark, telemetry=telemetry)
        context.read_gpu_power = create_driver(readings or {})
        [result] = await context.run_benchmark()
    return result, json.loads((context.log_directory / "power/manifest.json").read_text())


async def test_a_commands_own_window_gives_the_joules_of_the_plans_gpus(tmp_path):
    result, manifest = await run_with_exporter(tmp_path, lambda *_: (200, PAGE), required=True)

    assert result.verdict == "valid"
    assert result.metrics["mean_gpu_watts"] == pytest.approx(150)
    assert result.metrics["joules_per_token"] == pytest.approx(300 * 0.1 / 10, rel=1e-4)
    assert result.metrics["joules_per_total_token"] == pytest.approx(300 * 0.1 / 40, rel=1e-4)
    rows = read_rows(tmp_path / "logs/power/samples.csv")
    assert manifest["producer_git_commit"] == get_source_commit()
    assert {(row["hostname"], row["gpu_uuid"]) for row in rows} == {("n01", "GPU-0"), ("n01", "GPU-1")}
    assert (manifest["publication_valid"], manifest["sample_row_count"]) == (True, len(rows))


@pytest.mark.parametrize(("required", "verdict"), [(True, "invalid"), (False, "valid")])
async def test_an_exporter_that_dies_gives_no_energy(tmp_path, required, verdict):
    def reply(*_):
        return (500, "") if list(tmp_path.glob("logs/results_*")) else (200, PAGE)

    result, manifest = await run_with_exporter(tmp_path, reply, required=required, collect_interval_ms=3000)

    assert (result.verdict, "gpu_joules" in result.metrics) == (verdict, False)
    assert "was not read at both ends" in " ".join(result.reasons + result.notes)
    assert not manifest["publication_valid"]


async def test_missing_required_power_samples_fail_before_any_traffic(tmp_path):
    with pytest.raises(AttemptError, match="GPU 0 of n01 gave no power through the GPU exporter"):
        await run_with_exporter(tmp_path, lambda *_: (200, ""), required=True, startup_timeout_seconds=0.1)

    assert not (tmp_path / "logs/benchmark.out").exists()


async def test_a_client_with_a_wrong_clock_gets_no_energy(tmp_path):
    result, _ = await run_with_exporter(tmp_path, lambda *_: (200, PAGE), env={"SKEW": "-600"}, required=True)

    assert "off the supervisor's" in result.reasons[0]


async def test_a_clock_offset_that_stays_within_the_commands_run_withholds_the_package(tmp_path, monkeypatch):
    async def measure_clock_offset_s(self, node):
        return 4.0

    monkeypatch.setattr(LocalContext, "measure_clock_offset_s", measure_clock_offset_s)

    result, manifest = await run_with_exporter(tmp_path, lambda *_: (200, PAGE))

    assert "gpu_joules" not in result.metrics and "at least 4.0 s off" in " ".join(result.notes)
    assert (manifest["publication_valid"], manifest["clock_sync_failures"]) == (False, ["n01"])


@pytest.mark.parametrize("watts", [{}, {"0": build_reading("GPU-0", 50.0), "1": build_reading("GPU-1", 70.0)}])
async def test_the_driver_is_the_default_and_energy_per_token_needs_a_window(tmp_path, watts):
    with serve_replies(lambda *_: (404, "")) as (port, _):
        context = create_planned_context(
            tmp_path, port, roles=TWO_GPUS, benchmark=write_custom_benchmark(tmp_path, OMIT_TIMES="1")
        )
        context.read_gpu_power = create_driver(watts)
        [result] = await context.run_benchmark()

    assert (result.verdict, "joules_per_token" in result.metrics) == ("valid", False)
    assert result.metrics.get("mean_gpu_watts") == (pytest.approx(60) if watts else None)
    assert (context.log_directory / "power").exists() == bool(watts)


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({"concurrencies": (1, 2)}, ["measurement_window_missing"]),
        ({"concurrencies": (2,)}, ["measurement_window_missing", "measurement_window_unexpected"]),
        ({"env": {"OMIT_TIMES": "1"}}, ["measurement_window_result_mismatch"]),
    ],
)
async def test_each_concurrency_needs_one_window_that_agrees_with_its_result(tmp_path, options, reasons):
    _, manifest = await run_with_exporter(tmp_path, lambda *_: (200, PAGE), **options)

    assert (manifest["publication_valid"], manifest["reason_codes"]) == (False, reasons)


async def test_a_custom_exporter_is_read_by_its_mapping(tmp_path):
    _, manifest = await run_with_exporter(tmp_path, lambda *_: (200, AMD_PAGE), dcgm_exporter=AMD_EXPORTER)

    columns = ("gpu_uuid", "power_w", "gpu_util_pct", "sm_active", "temperature_c")
    rows = {tuple(map(row.get, columns)) for row in read_rows(tmp_path / "logs/power/samples.csv")}
    assert rows == {("S0", "100.0", "40.0", "", "60.0"), ("S1", "200.0", "", "", "60.0")}
    assert (manifest["source_metric"], manifest["power_scope"]) == ("gpu_power_usage", "socket")
    assert manifest["publication_valid"]
    assert read_rows(tmp_path / "logs/power/extra-metrics.csv")[0]["gpu_energy_consumed"] == "7.0"


async def test_an_exporters_gpus_are_matched_by_identity_where_its_numbering_differs(tmp_path):
    readings = {"0": build_reading("S3"), "1": build_reading("S2")}

    result, _ = await run_with_exporter(
        tmp_path, lambda *_: (200, AMD_PAGE), dcgm_exporter=AMD_EXPORTER, readings=readings
    )

    assert result.metrics["mean_gpu_watts"] == pytest.approx(350)


async def test_gpus_are_matched_by_identity_after_a_query_of_the_driver_has_failed():
    replies = iter([{}, {"0": build_reading("b")}])
    exporter = PowerExporterSpec(urls=((0, "http://n01/metrics"),), image="", command="", mapping=ExporterMapping())

    async def read_driver(node):
        return next(replies)

    async def fetch_page(url):
        return 'DCGM_FI_DEV_POWER_USAGE{gpu="0",UUID="a"} 100\nDCGM_FI_DEV_POWER_USAGE{gpu="1",UUID="b"} 200\n'

    reader = GpuPowerReader(PowerSpec(exporter=exporter), read_driver, fetch_page)
    await reader.read_node(0)

    assert (await reader.read_node(0))["0"].power_w == 200


@pytest.mark.parametrize("sample", ['{gpu="1",UUID="b"} 0', '{gpu="1",UUID="b",GPU_I_ID="1"} 5', '{gpu="1"} 5'])
async def test_zero_watts_a_mig_instance_and_an_unidentified_gpu_are_no_samples(tmp_path, sample):
    page = f'DCGM_FI_DEV_POWER_USAGE{{gpu="0",UUID="a"}} 100\nDCGM_FI_DEV_POWER_USAGE{sample}\n'

    result, manifest = await run_with_exporter(tmp_path, lambda *_: (200, page))

    assert "GPU 1 of n01 gave no reading" in " ".join(result.notes)
    assert "expected_device_missing" in manifest["reason_codes"]


@pytest.mark.parametrize(
    ("gpu", "reason", "fault"),
    [
        ("1", "thermal", "for heat"),
        ("1", "hardware", "for a hardware fault"),
        ("1", "power_cap", ""),
        ("2", "thermal", ""),
    ],
)
async def test_a_slowdown_of_a_gpu_under_test_invalidates_the_point(tmp_path, gpu, reason, fault):
    readings = {index: build_reading(f"GPU-{index}", 100, [reason] * (index == gpu)) for index in "012"}

    result, _ = await run_with_exporter(tmp_path, lambda *_: (200, PAGE), readings=readings, collect_interval_ms=10)

    expected = [f"GPU 1 of n01 slowed down {fault}"] if fault else []
    assert [text.partition(" in ")[0] for text in result.reasons] == expected
    assert read_rows(tmp_path / "logs/gpu_clocks.csv")[0]["clock_mhz"] == "1980"


async def test_cpu_and_nvswitch_power_are_saved_in_srt_slurms_formats(tmp_path):
    page = PAGE + "".join(
        f'cpu_power_acpi_watts{{type="{rail}",socket="{socket}"}} {watts}\n'
        for socket in range(2)
        for rail, watts in (("total", 90 + 20 * socket), ("cpu_rail", 50))
    )
    page += 2 * 'DCGM_FI_DEV_NVSWITCH_POWER_VDD{nvswitch="0"} 30\n'

    result, _ = await run_with_exporter(
        tmp_path, lambda *_: (200, page), cpu_power_exporter={}, nvswitch_exporter={"binary": "dcgm-exporter"}
    )

    row = read_rows(tmp_path / "logs/power/cpu/samples.csv")[1]
    assert ",".join(list(row.values())[2:]) == "n01,acpi,CPU1:cpuSidePowerUsageW,1,110.0,50.0,,,,200.0"
    assert result.metrics["cpu_joules"] == pytest.approx(200 * 0.1, rel=1e-4)
    switches = read_rows(tmp_path / "logs/power/nvswitch_samples.csv")
    assert {(row["switch"], row["vdd_w"]) for row in switches} == {("0", "30.0"), ("0#1", "30.0")}


async def test_dcgms_cpu_rail_is_not_reported_as_a_sockets_power(tmp_path):
    page = PAGE + 'cpu_power_dcgm_watts{type="cpu_rail",socket="0"} 50\n'

    result, _ = await run_with_exporter(tmp_path, lambda *_: (200, page), cpu_power_exporter={"source": "dcgm"})

    row = read_rows(tmp_path / "logs/power/cpu/samples.csv")[0]
    assert ",".join(list(row.values())[2:]) == "n01,dcgm,CPU0:cpuPowerUsageW,0,50.0,50.0,,,,50.0"
    assert result.metrics["mean_cpu_rail_watts"] == pytest.approx(50) and "cpu_joules" not in result.metrics


async def test_required_cpu_power_without_a_reading_fails_before_any_traffic(tmp_path):
    cpu_power = {"enabled": True, "required": True, "startup_timeout_seconds": 0.1}

    with pytest.raises(AttemptError, match="n01 gave no CPU power"):
        await run_with_exporter(tmp_path, lambda *_: (200, PAGE), cpu_power=cpu_power)
