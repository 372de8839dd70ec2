"""The amdgpu driver's files, laid out as in the kernel's kgd_pp_interface.h and kfd_topology.c."""

import ctypes
import os
import struct
from pathlib import Path

import pytest

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.gpu.amd import AmdVendor
from orchestrator.gpu.registry import find_vendor_by_model
from orchestrator.gpu.vendor import GpuQueryError
from orchestrator.model.site import SiteSettings
from orchestrator.site.discovery import build_vendor_keys
from orchestrator.site.gpu_check import check_gpus


def build_metrics_table(revision, counters):
    """`counters` are the cycles, then those of PROCHOT, the power limit and the three thermal throttlers."""
    header = struct.pack("<HBB", 0, 1, revision)
    if revision == 9:
        # The types are 2 for 16 bits and 6 for 64, and the counters' ids start at 9.
        attributes = [struct.pack("<Q3H", 2 << 20 | 3, 60, 60, 60)]
        attributes += [struct.pack("<QQ", 6 << 20 | (9 + index) << 10 | 1, n) for index, n in enumerate(counters)]
        return header + struct.pack("<i", len(attributes)) + b"".join(attributes)

    class MetricsTable(ctypes.Structure):
        _fields_ = (
            ("header", ctypes.c_uint8 * 4),
            ("temperatures_power_and_activity", ctypes.c_uint16 * 6),
            # Revision 7 added mem_max_bandwidth before energy_accumulator and system_clock_counter.
            ("wide_fields", ctypes.c_uint64 * (2 if revision == 6 else 3)),
            ("counters", ctypes.c_uint32 * 6),
        )

    return bytes(MetricsTable(header=tuple(header), counters=tuple(counters)))


@pytest.fixture
def sysfs(tmp_path):
    """A CPU and two GPUs, whose order in KFD is not that of their render nodes."""
    files = {
        "kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0",
        f"kfd/kfd/proc/{os.getpid()}/vram_502": "0",
        "kfd/kfd/proc/4194305/vram_502": 1 << 36,
    }
    for node, minor in ((2, 136), (10, 128)):
        device = f"drm/renderD{minor}/device"
        files |= {
            f"kfd/kfd/topology/nodes/{node}/properties": f"simd_count 1024\ndrm_render_minor {minor}",
            f"kfd/kfd/topology/nodes/{node}/gpu_id": 500 + node,
            f"{device}/serial_number": f"S{minor}",
            f"{device}/mem_info_vram_used": 1 << 36 if node == 2 else 284 << 20,
            f"{device}/gpu_busy_percent": 97,
            f"{device}/hwmon/hwmon3/power1_input": 1_250_000_000,
            f"{device}/hwmon/hwmon3/temp2_input": 71_000,
            f"{device}/hwmon/hwmon3/freq1_input": 2_400_000_000,
        }
    for name, value in files.items():
        (path := tmp_path / "class" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    return tmp_path


def test_devices_are_listed_in_rocms_order_with_their_processes(sysfs):
    devices = AmdVendor(sysfs).list_devices(None)

    assert [(device["used_mib"], device["processes"]) for device in devices] == [
        (65536, ["a process (pid 4194305)"]),
        (284, []),
    ]


@pytest.mark.parametrize(
    ("used_gib", "owned_gib", "expected_gib"), [(8, 0, 0), (9, 0, 9), (5, 4, 4), (100, 4, 100)], ids=str
)
def test_a_small_residue_of_exited_processes_does_not_count_as_used(sysfs, used_gib, owned_gib, expected_gib):
    device = sysfs / "class/drm/renderD136/device"
    (device / "mem_info_vram_total").write_text(str(288 << 30))
    (device / "mem_info_vram_used").write_text(str(used_gib << 30))
    (sysfs / "class/kfd/kfd/proc/4194305/vram_502").write_text(str(owned_gib << 30))

    assert AmdVendor(sysfs).list_devices(None)[0]["used_mib"] == expected_gib << 10


def test_a_driver_without_gpus_is_an_error(tmp_path):
    assert not AmdVendor(tmp_path).is_present()
    (tmp_path / "class/kfd/kfd/topology").mkdir(parents=True)

    assert AmdVendor(tmp_path).is_present()
    with pytest.raises(GpuQueryError, match="shows this job no GPU"):
        AmdVendor(tmp_path).list_devices(None)


def test_sensors_that_a_gpu_lacks_are_none(sysfs):
    assert AmdVendor(sysfs).open_sensors().read_gpus()["0"] == {
        "uuid": "S136",
        "power_w": 1250,
        "utilization_pct": 97,
        "temperature_c": 71,
        "clock_mhz": 2400,
        "memory_clock_mhz": None,
        "throttle_reasons": None,
    }


@pytest.mark.parametrize("revision", [6, 7, 8, 9])
@pytest.mark.parametrize(
    ("increments", "reasons"),
    [((0, 900, 0, 0, 0), ["power_cap"]), ((0, 0, 2, 0, 300), ["thermal"]), ((50, 0, 2, 0, 0), ["hardware"])],
)
def test_throttling_is_the_growth_of_the_firmwares_counters(sysfs, revision, increments, reasons):
    path, sensors = sysfs / "class/drm/renderD136/device/gpu_metrics", AmdVendor(sysfs).open_sensors()
    path.write_bytes(build_metrics_table(revision, [2**32 - 400] + [7000] * 5))
    assert sensors.read_gpus()["0"]["throttle_reasons"] == []

    path.write_bytes(build_metrics_table(revision, [600, *(7000 + increment for increment in increments)]))

    assert sensors.read_gpus()["0"]["throttle_reasons"] == reasons


@pytest.mark.parametrize("table", [build_metrics_table(5, range(6)), build_metrics_table(9, range(6))[:40], b""])
def test_throttling_is_unknown_for_another_layout(sysfs, table):
    (sysfs / "class/drm/renderD136/device/gpu_metrics").write_bytes(table)

    assert AmdVendor(sysfs).open_sensors().read_gpus()["0"]["throttle_reasons"] is None


@pytest.mark.parametrize("gpu_type", ["mi355x", "MI300X", "amd_instinct_mi355_oam"])
def test_cluster_init_proposes_the_shipped_profiles_keys_for_an_amd_gres(gpu_type):
    shipped = load_cluster("mi355x", env={}, cwd=Path("/"))

    assert build_vendor_keys(find_vendor_by_model(gpu_type), "pyxis") == {
        "visible_devices_env": shipped.visible_devices_env,
        "default_mounts": shipped.default_mounts,
    }
    assert build_vendor_keys(find_vendor_by_model("nvidia_h100_80gb_hbm3"), "pyxis") == {}


@pytest.mark.parametrize(
    ("variable", "mounts", "gpu_count", "status", "detail"),
    [
        ("CUDA_VISIBLE_DEVICES", (), 2, "warning", "the GPUs are AMD's"),
        ("ROCR_VISIBLE_DEVICES", ("/dev/dri",), 2, "warning", "does not give containers /dev/kfd"),
        ("ROCR_VISIBLE_DEVICES", ("/dev/dri", "/dev/kfd"), 8, "failed", "shows 2 GPUs"),
        ("ROCR_VISIBLE_DEVICES", ("/dev/dri", "/dev/kfd"), 2, "ok", "2 AMD GPUs"),
    ],
)
def test_cluster_check_compares_the_profile_with_the_gpus(sysfs, variable, mounts, gpu_count, status, detail):
    for path in sysfs.glob("class/drm/*/device"):
        (path / "gpu_metrics").write_bytes(build_metrics_table(8, range(6)))
    site = SiteSettings(python="python3", runtime="pyxis", visible_devices_env=variable)

    outcome = check_gpus(AmdVendor(sysfs), site, gpu_count, mounts)

    assert outcome[0] == status and detail in outcome[1]
