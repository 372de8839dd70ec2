"""The part of `cluster check` that compares a node's GPUs with the profile."""

from collections.abc import Collection
from typing import Literal

from orchestrator.gpu.vendor import GpuQueryError, GpuVendor
from orchestrator.model.site import SiteSettings

type GpuCheckOutcome = tuple[Literal["ok", "warning", "failed", "unchecked"], str, str]
"""A status, its detail and a remedy."""


def check_gpus(
    vendor: GpuVendor | None, site: SiteSettings, expected_count: int | None, mount_targets: Collection[str]
) -> GpuCheckOutcome:
    """`expected_count` is None if the job did not ask for the node's GPUs."""
    if vendor is None:
        return "unchecked", "the node has no NVIDIA or AMD driver", ""
    variable = vendor.visible_devices_variable
    # HIP obeys CUDA's variable and its own too, but CUDA obeys only its own.
    if site.visible_devices_env != variable:
        detail = f"the GPUs are {vendor.display_name}'s, and the profile selects them with {site.visible_devices_env}"
        return "failed" if vendor.ignores_other_masks else "warning", detail, f"Set `visible_devices_env: {variable}`."
    if site.runtime == "pyxis" and (
        missing := [path for path in vendor.container_devices if path not in mount_targets]
    ):
        mounts = ", ".join(f"{path}: {path}" for path in missing)
        remedy = f"Unless the site's enroot mounts them, add `{mounts}` to `default_mounts`."
        return "warning", f"the profile does not give containers {' or '.join(missing)}", remedy
    if expected_count is None:
        return "unchecked", "the job asked for no GPUs", ""
    try:
        readings = vendor.open_sensors().read_gpus().values()
    except GpuQueryError as error:
        return "failed", str(error), "Ask the site's operators to check the driver."
    if len(readings) < expected_count:
        detail = f"the node shows {len(readings)} GPUs, and the profile says {expected_count}"
        return "failed", detail, "Correct `gpus_per_node`."
    for key, name in (("power_w", "power"), ("throttle_reasons", "throttling")):
        if any(reading.get(key) is None for reading in readings):
            return "warning", f"the driver does not report the GPUs' {name}", "Jobs run, but cannot record it."
    return "ok", f"{len(readings)} {vendor.display_name} GPUs, which report their power and throttling", ""
