"""The registered GPU vendors, and lookups across them."""

import re

from orchestrator.gpu.amd import AmdVendor
from orchestrator.gpu.nvidia import NvidiaVendor
from orchestrator.gpu.vendor import GpuModel, GpuVendor

DEFAULT_GPU_VENDOR: GpuVendor = NvidiaVendor()
"""Assumed wherever no node has shown its vendor."""

GPU_VENDORS: dict[str, GpuVendor] = {vendor.name: vendor for vendor in (DEFAULT_GPU_VENDOR, AmdVendor())}

SLURM_GPU_MASK_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
"""Slurm lists the job's GPUs in some or all of these, depending on `Flags` in gres.conf and not on the vendor."""


def detect_gpu_vendor() -> GpuVendor | None:
    """Return the first vendor whose driver this machine has."""
    return next((vendor for vendor in GPU_VENDORS.values() if vendor.is_present()), None)


def find_vendor_by_mask(variable: str) -> GpuVendor | None:
    """Return the vendor that selects GPUs with `variable`, the cluster's `visible_devices_env`."""
    return next((v for v in GPU_VENDORS.values() if v.visible_devices_variable == variable), None)


def find_vendor_by_model(gpu_type: str) -> GpuVendor | None:
    """`gpu_type` is a recipe's, or a Gres type such as `amd_instinct_mi355_oam`."""
    return next((vendor for vendor in GPU_VENDORS.values() if re.search(vendor.model_pattern, gpu_type)), None)


def parse_model_name(gpu_type: str) -> str:
    """Return the model without vendor and variant: `gb200` for the Gres type `nvidia_gb200`."""
    without_vendor = re.sub(f"^(({'|'.join(GPU_VENDORS)}|instinct)[^a-z0-9])+", "", gpu_type.lower())
    return re.split(r"[^a-z0-9]", without_vendor)[0]


def find_gpu_model(gpu_type: str) -> GpuModel | None:
    name = parse_model_name(gpu_type)
    return next((vendor.models[name] for vendor in GPU_VENDORS.values() if name in vendor.models), None)
