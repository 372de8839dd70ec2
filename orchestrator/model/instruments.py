"""Telemetry that the supervisor records during benchmark points: power, profiles and metrics."""

from typing import Literal

from msgspec import Struct, field

EXPORTER_ROLE = "exporter"
"""The role of the steps that only observe the job."""

type NodeUrls = tuple[tuple[int, str], ...]
"""Pairs of a node index and that node's metrics URL."""


class ExporterMapping(Struct, frozen=True, kw_only=True):
    """The metrics and labels of a GPU exporter. The defaults are DCGM's."""

    power_metric: str = "DCGM_FI_DEV_POWER_USAGE"
    power_scope: str = "gpu_device_board_as_reported_by_dcgm"
    utilization_metric: str | None = "DCGM_FI_DEV_GPU_UTIL"
    sm_active_metric: str | None = "DCGM_FI_PROF_SM_ACTIVE"
    temperature_metric: str | None = "DCGM_FI_DEV_GPU_TEMP"
    index_label: str = "gpu"
    identity_label: str = "UUID"
    instance_labels: tuple[str, ...] = ("GPU_I_ID", "GPU_I_PROFILE")
    """A sample with one of these labels describes a part of a GPU."""
    extra_metrics: tuple[str, ...] = ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",)
    extra_labels: tuple[str, ...] = ("DCGM_FI_DRIVER_VERSION",)


class PowerExporterSpec(Struct, frozen=True, kw_only=True):
    """A GPU exporter on each node that has GPUs under test."""

    urls: NodeUrls
    image: str
    command: str
    mapping: ExporterMapping = field(default_factory=ExporterMapping)


class PowerSpec(Struct, frozen=True, kw_only=True):
    directory: str = field(default="power", name="folder")
    interval_s: float = 1.0
    is_requested: bool = field(default=False, name="asked")
    """The recipe requests power sampling. Otherwise a node without a power reading is not an error."""
    required: bool = False
    startup_timeout_s: float = 30.0
    request_timeout_s: float = 2.0
    closing_timeout_s: float = 10.0
    """The timeout for the first sample after a measurement window."""
    check_clocks: bool = True
    exporter: PowerExporterSpec | None = None
    """If None, the node agents read the power from the driver."""
    pools: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """In a job without workers: each service that owns nodes, and those nodes. All their GPUs are sampled."""
    concurrencies: tuple[int, ...] = ()
    """The recipe's concurrencies, each of which must get a measurement window."""
    nvswitch_urls: NodeUrls = ()


class CpuPowerSpec(Struct, frozen=True, kw_only=True):
    urls: NodeUrls
    directory: str
    interval_s: float
    request_timeout_s: float
    startup_timeout_s: float
    required: bool = False


class ProfileCapture(Struct, frozen=True, kw_only=True):
    """The profile of one step."""

    step: str
    files: str
    """A glob pattern, relative to the logs directory."""
    urls: tuple[str, ...] = ()
    """Base URLs, one of which serves `start_profile` and `stop_profile`. Empty if the step starts profiling itself."""
    body: dict[str, str | int | list[str]]


class ProfilingSpec(Struct, frozen=True, kw_only=True):
    type: Literal["torch", "nsys", "nsys-time"]
    captures: tuple[ProfileCapture, ...]
    report_timeout_s: float = 120.0
    """The time to keep the allocation while a profile file is still being written."""


class InstrumentSpecs(Struct, frozen=True, kw_only=True):
    power: PowerSpec | None = None
    cpu_power: tuple[CpuPowerSpec, ...] = ()
    profiling: ProfilingSpec | None = None
    scrape_interval_s: float | None = None
    """The interval of periodic metric scrapes, in addition to those at the start and end of a window."""
