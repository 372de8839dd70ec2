"""The `profiling`, `telemetry` and `observability` blocks of a recipe."""

from typing import Literal

from msgspec import field

from orchestrator.config.fields import (
    ConfigModel,
    FreeMap,
    NonEmptyStr,
    NonNegativeInt,
    PortNumber,
    PositiveInt,
    PositiveSeconds,
)


class ProfilingPhase(ConfigModel, frozen=True, kw_only=True):
    """The range of engine steps to profile in the workers of one role."""

    start_step: NonNegativeInt | None = None
    """The first engine step to capture."""
    stop_step: NonNegativeInt | None = None
    """The engine step at which the capture stops. It is not captured."""
    capture_scope: str = "all"
    """`all` captures every process of the role. Otherwise, `worker_index` and `worker_rank` select one process."""
    worker_index: NonNegativeInt = 0
    """The index of the worker to capture, if `capture_scope` is not `all`."""
    worker_rank: NonNegativeInt = 0
    """The rank of the process to capture, within that worker."""


class ProfilingConfig(ConfigModel, frozen=True, kw_only=True):
    """Profiling of the workers with the PyTorch profiler or Nsight Systems."""

    type: Literal["none", "torch", "nsys", "nsys-time"] = "none"
    """The profiler. `torch` and `nsys` capture a range of engine steps, and `nsys-time` captures a time
    interval."""
    prefill: ProfilingPhase | None = None
    """The engine steps to capture in prefill workers."""
    decode: ProfilingPhase | None = None
    """The engine steps to capture in decode workers."""
    aggregated: ProfilingPhase | None = None
    """The engine steps to capture in aggregated workers."""
    delay_secs: NonNegativeInt | None = None
    """`nsys-time`: the seconds from a worker's start to the start of the capture."""
    duration_secs: PositiveInt | None = None
    """`nsys-time`: the length of the capture, in seconds."""
    benchmark_duration_secs: PositiveInt = 300
    """`nsys-time`: tells a `custom` benchmark command for how many seconds to send traffic."""
    extra_nsys_args: tuple[str, ...] = ()
    """Extra arguments for `nsys profile`."""
    nsys_trace: str = "cuda,nvtx"
    """The APIs that nsys traces, separated by commas."""
    trace_fork_before_exec: bool | None = None
    """Make nsys trace forked child processes."""
    capture_range_end: str = "stop"
    """What nsys does at the end of the step range: the value of its `--capture-range-end`."""
    detailed_trace_annotation: bool = False
    """Make the engine emit finer NVTX ranges."""
    nsys_library_paths: tuple[str, ...] = ()
    """Directories to prepend to LD_LIBRARY_PATH when a worker runs under nsys."""


class GpuLabels(ConfigModel, frozen=True, kw_only=True):
    """The labels that identify a GPU in an exporter's samples."""

    index: NonEmptyStr
    """The label with the GPU's index on its node."""
    identity: NonEmptyStr
    """The label that is unique to one physical GPU, such as its serial number."""
    instance: tuple[str, ...] = ()
    """Labels that mark a sample for a part of a GPU. Such samples are ignored."""


class GpuMetric(ConfigModel, frozen=True, kw_only=True):
    """One metric of a GPU exporter."""

    metric: NonEmptyStr
    """The metric's name."""


class GpuPowerMetric(ConfigModel, frozen=True, kw_only=True):
    """The power metric of a GPU exporter."""

    metric: NonEmptyStr
    """The metric's name."""
    scope: NonEmptyStr
    """What the metric measures. It is stored as `power_scope` in the manifest."""


class GpuMetrics(ConfigModel, frozen=True, kw_only=True):
    """The metrics that are read from a GPU exporter."""

    power: GpuPowerMetric
    """The power draw, in watts."""
    gpu_util: GpuMetric | None = None
    """The utilization, in percent."""
    sm_active: GpuMetric | None = None
    """The fraction of time for which the multiprocessors are active, from 0 to 1."""
    temperature: GpuMetric | None = None
    """The temperature, in degrees Celsius."""


class ExporterConfig(ConfigModel, frozen=True, kw_only=True):
    """A Prometheus exporter that runs on each worker node."""

    container_image: str | None = None
    """The exporter's image."""
    port: PortNumber | None = None
    """The exporter's port, if `command` has no `{port}` placeholder. Otherwise a free port is assigned."""
    command: str | None = None
    """A command that replaces the exporter's default command."""
    binary: str | None = None
    """An executable on the node, to run instead of an image. A relative path with a directory starts at
    `srtctl_root`."""
    kind: Literal["dcgm", "custom"] = "dcgm"
    """The kind of GPU exporter. `custom` requires `command` or `binary`, `gpu_labels` and `gpu_metrics`."""
    gpu_labels: GpuLabels | None = None
    """The labels that identify a GPU. The defaults are DCGM's."""
    gpu_metrics: GpuMetrics | None = None
    """The metrics to read. The defaults are DCGM's."""
    gpu_extra_metrics: tuple[NonEmptyStr, ...] | None = None
    """More metrics, which are copied to `extra-metrics.csv`. The default for DCGM is its energy counter."""
    gpu_extra_labels: tuple[NonEmptyStr, ...] | None = None
    """Labels of the power metric, which are copied to `extra-metrics.csv`. The default for DCGM is the driver's
    version."""


class CpuPowerExporterConfig(ConfigModel, frozen=True, kw_only=True):
    """Sampling of CPU power into `cpu/` of the power directory. A node without a reading never fails the job."""

    port: PortNumber | None = None
    """The exporter's port, if it is free. By default a free port is assigned."""
    source: Literal["auto", "acpi", "dcgm", "rapl"] = "auto"
    """The sensors: `acpi` power meters, as on NVIDIA's CPUs, or the `rapl` counters of x86 CPUs. `auto` is `acpi`.
    `dcgm` gives only the rails that DCGM reports."""


class CpuPowerConfig(ConfigModel, frozen=True, kw_only=True):
    """Sampling of CPU power at an interval of its own, into a directory of its own."""

    enabled: bool = False
    """Sample CPU power."""
    source: Literal["auto", "acpi", "dcgm"] = "auto"
    """The sensors. `auto` is `acpi`."""
    sample_interval_seconds: PositiveSeconds = 0.1
    """The interval between samples."""
    startup_timeout_seconds: PositiveSeconds = 30.0
    """The timeout for the first sample."""
    required: bool = False
    """Fail the job if CPU power cannot be sampled."""
    storage_subdir: NonEmptyStr = "cpu_power"
    """The subdirectory of the log directory to which the samples are written."""


class TelemetryConfig(ConfigModel, frozen=True, kw_only=True):
    """Sampling of GPU power during the measurement window of each benchmark point."""

    enabled: bool = False
    """Sample GPU power. If the key is omitted, power is read from the driver wherever the GPUs are real."""
    required: bool = False
    """Fail the job if power cannot be sampled."""
    dcgm_exporter: ExporterConfig | None = None
    """A GPU exporter to start and read instead of the driver. The default is the cluster's `default_gpu_exporter`."""
    collect_interval_ms: PositiveInt = 1000
    """The interval between power samples."""
    storage_subdir: NonEmptyStr = "power"
    """The subdirectory of the log directory to which the samples are written."""
    startup_timeout_seconds: PositiveSeconds = 30.0
    """The timeout for the first sample."""
    request_timeout_seconds: PositiveSeconds = 2.0
    """The timeout for each sample."""
    collector_join_timeout_seconds: PositiveSeconds | None = None
    """The timeout for the sample that follows the end of a point. The default is 10."""
    clock_sync_check: bool = True
    """Check that the benchmark client's clock agrees with the sampler's."""
    cpu_power_exporter: CpuPowerExporterConfig | None = None
    """Sample CPU power along with GPU power."""
    cpu_power: CpuPowerConfig | None = None
    """Sample CPU power independently of GPU power."""
    nvswitch_exporter: ExporterConfig | None = None
    """A DCGM exporter for the power of the NVSwitches. The default is the cluster's `default_nvswitch_exporter`."""


class TachometerConfig(ConfigModel, frozen=True, kw_only=True):
    """Scraping of the Prometheus metrics of the engines and the exporters. slurmserve scrapes them itself, so the
    keys for srt-slurm's external scraper have no effect."""

    enabled: bool | None = None
    """Save the metrics throughout each point. False saves them only at its start and end, and starts no
    exporters. The default is true, except on a lab."""
    collect_interval_ms: PositiveInt = 1000
    """The interval between scrapes."""
    binary_path: str | None = None
    """The external scraper's executable."""
    sync_interval_secs: NonNegativeInt | None = None
    """The interval at which the external scraper writes its data."""
    compaction_threads: NonNegativeInt | None = None
    """The number of the external scraper's compaction threads."""
    storage_subdir: str | None = None
    """The external scraper's output directory."""
    extra_metadata: FreeMap = field(default_factory=dict)
    """Labels that the external scraper adds to each row."""
    shutdown_grace_secs: PositiveSeconds = 120.0
    """The timeout for the external scraper to stop."""
    default_exporters: bool = True
    """Start the GPU, node and process exporters."""
    default_gpu_exporter: ExporterConfig | None = None
    """An exporter that replaces the cluster's `default_gpu_exporter`."""
    dcgm_exporter: ExporterConfig | None = None
    """The exporter of GPU metrics."""
    node_exporter: ExporterConfig | None = None
    """The exporter of node metrics."""
    process_exporter: ExporterConfig | None = None
    """The exporter of process metrics."""


class ObservabilityConfig(ConfigModel, frozen=True, kw_only=True):
    """Tracing and metrics collection."""

    enabled: bool = False
    """Enable Dynamo's tracing and TRT-LLM's performance statistics."""
    enable_otel: bool = False
    """Export OpenTelemetry spans to `otel_endpoint`."""
    otel_endpoint: str | None = None
    """The address of the OpenTelemetry collector."""
    tachometer: TachometerConfig | None = None
    """Scraping of the engines' Prometheus metrics."""
    nsys: FreeMap | None = None
    """Settings of srt-slurm's automatic Nsight Systems capture."""
