"""The built-in exporters, each as a process, read by Prometheus's own parser."""

import contextlib
import os
import socket
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.exporters import cpu_power
from orchestrator.results.energy.exporter_page import parse_cpu_page
from tests.support.stand_in_gpus import install_nvidia_driver
from tests.support.wait import wait_until

COMMAND = (sys.executable, "-m", "orchestrator.exporters")


def write_files(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")


@contextlib.contextmanager
def run_exporter(*arguments, env=None):
    """Yield a function that returns the exporter's page, or "" until it listens."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def fetch_page():
        with contextlib.suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        return ""

    with subprocess.Popen([*COMMAND, *arguments, f"--port={port}"], env=os.environ | (env or {})) as process:
        try:
            yield fetch_page
        finally:
            process.terminate()


def parse_samples(page):
    families = text_string_to_metric_families(page)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_acpi_meters_are_classified_by_their_firmware_labels(tmp_path):
    channels = {
        "Grace Power Socket 0": 98_500_000,
        "CPU Power Socket 0": 50_000_000,
        "SysIO Power Socket 0": 0,
        "Module Power Socket 0": 900_000_000,
        "Total Input Power in uW socket 1": 120_000_000,
        "SOC Rail Input Power in uW socket 1": 7_000_000,
    }
    for index, (label, microwatts) in enumerate(channels.items()):
        files = {"name": "power_meter", "power1_oem_info": label, "power1_average": microwatts}
        write_files(tmp_path / f"class/hwmon/hwmon{index}/device", files)

    # The modules of GPUs 0 and 1 differ by 2%, and those of GPUs 2 and 7 by 9%.
    sockets = {0: 0, 1: 0, 2: 1, 7: 1}
    write_files(tmp_path, {f"bus/pci/devices/000{gpu}:0a:00.0/numa_node": socket for gpu, socket in sockets.items()})
    env = install_nvidia_driver(tmp_path / "driver", os.environ)

    with run_exporter("cpu-power", f"--sysfs={tmp_path}", env=env) as fetch_page:
        samples = wait_until(lambda: parse_cpu_page(fetch_page()))

    assert samples == [
        ("acpi", 0, {"total": 98.5, "cpu_rail": 50, "module": 505}),
        ("acpi", 1, {"total": 120, "soc": 7}),
    ]


def test_dcgms_fields_are_the_cpu_and_sysio_meters(tmp_path):
    for index, rail in enumerate(("Grace", "CPU", "SysIO"), 1):
        files = {"name": "power_meter", "power1_oem_info": f"{rail} Power Socket 0", "power1_average": index * 10**6}
        write_files(tmp_path / f"class/hwmon/hwmon{index}", files)

    with run_exporter("cpu-power", "--source=dcgm", f"--sysfs={tmp_path}") as fetch_page:
        assert wait_until(lambda: parse_cpu_page(fetch_page())) == [("dcgm", 0, {"cpu_rail": 2, "soc": 3})]


def test_rapl_power_is_the_energy_of_each_package_across_a_wrap(tmp_path, monkeypatch):
    zones = {"intel-rapl:0": "package-1", "intel-rapl:0:0": "core", "intel-rapl:2": "psys"}
    root = tmp_path / "class/powercap"
    for zone, name in zones.items():
        write_files(root / zone, {"name": name, "energy_uj": 900_000_000, "max_energy_range_uj": 10**9})
    sensors = cpu_power.RaplPackages(tmp_path)
    monkeypatch.setattr(cpu_power.time, "monotonic", lambda: 10.0)
    assert parse_cpu_page("\n".join(sensors.read_lines())) == []

    for zone in zones:
        write_files(root / zone, {"energy_uj": 300_000_000})
    monkeypatch.setattr(cpu_power.time, "monotonic", lambda: 12.0)

    assert parse_cpu_page("\n".join(sensors.read_lines())) == [("rapl", 1, {"package": 200})]


@pytest.mark.parametrize(("source", "remedy"), [("acpi", "source: rapl"), ("rapl", "source: acpi")])
def test_a_node_without_the_sensors_says_so(tmp_path, source, remedy):
    argv = [*COMMAND, "cpu-power", "--port=0", f"--source={source}", f"--sysfs={tmp_path}"]

    completed = subprocess.run(argv, capture_output=True, text=True)

    assert completed.returncode == 1
    assert completed.stderr.startswith("CPU power is not sampled") and remedy in completed.stderr


def test_node_metrics_are_this_machines(tmp_path):
    write_files(tmp_path, {"class/infiniband/mlx5_0/ports/1/counters/port_xmit_data": 10})

    with run_exporter("node-exporter", f"--sysfs={tmp_path}") as fetch_page:
        samples = parse_samples(wait_until(fetch_page))

    assert samples["node_cpu_seconds_total", "0", "user"] > 0
    assert samples["node_memory_MemTotal_bytes",] >= samples["node_memory_MemFree_bytes",] > 0
    assert samples["node_infiniband_port_data_transmitted_bytes_total", "mlx5_0", "1"] == 40


def test_only_the_jobs_own_processes_are_reported():
    tag = f"job{os.getpid()}"
    with contextlib.ExitStack() as stack:
        for step in (f"{tag}/decode-0", f"{tag}/decode-0", "other/prefill-0"):
            stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"SLURMSERVE_STEP": step}))
        fetch_page = stack.enter_context(run_exporter("process-exporter", env={"SLURMSERVE_STEP": f"{tag}/exporter"}))
        samples = parse_samples(wait_until(fetch_page))

    assert samples["namedprocess_namegroup_num_procs", "decode-0:cat"] == 2
    assert not any("prefill" in key[1] for key in samples)
