import json
import os
import subprocess
import sys

import pytest

from orchestrator.gpu.nvidia import NvidiaVendor
from orchestrator.gpu.vendor import GpuQueryError
from tests.support.stand_in_gpus import install_nvidia_driver


def test_devices_are_listed_with_their_processes():
    outputs = {
        "--query-gpu": "0, GPU-a, 70000, NVIDIA H100 80GB HBM3\n1, GPU-b, [N/A], NVIDIA GB200\n",
        "--query-compute-apps": "GPU-a, 42, sglang::scheduler\nGPU-other, 43, python3\n",
    }

    devices = NvidiaVendor().list_devices(lambda argv: (0, outputs[argv[1].partition("=")[0]]))

    assert devices == [
        {"index": 0, "used_mib": 70000, "processes": ["sglang::scheduler (pid 42)"], "has_coherent_memory": False},
        {"index": 1, "used_mib": 0, "processes": [], "has_coherent_memory": True},
    ]


def test_a_failed_query_raises_with_the_tools_output():
    with pytest.raises(GpuQueryError, match=r"nvidia-smi fails: Unable to determine the device handle$"):
        NvidiaVendor().list_devices(lambda argv: (15, "Unable to determine the device handle\n"))


@pytest.mark.parametrize(
    ("mask", "reasons"),
    [(0x1, []), (0x4, ["power_cap"]), (0x24, ["power_cap", "thermal"]), (0x48, ["thermal"]), (0x8, ["hardware"])],
)
def test_the_sensors_are_read_through_nvml(tmp_path, mask, reasons):
    env = install_nvidia_driver(tmp_path, os.environ, throttled_gpu=1, throttle_mask=mask)
    script = "import json, orchestrator.gpu.nvml as n; print(json.dumps(n.NvmlSensors().read_gpus()))"

    readings = json.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | env))

    assert len(readings) == 8
    assert readings["1"] == {
        "uuid": "GPU-1",
        "power_w": 150.0,
        "utilization_pct": 90,
        "temperature_c": None,
        "clock_mhz": 1980,
        "memory_clock_mhz": 2619,
        "throttle_reasons": reasons,
    }
