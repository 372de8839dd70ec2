"""Where GPU power is read from: an exporter that the job starts, or the driver."""

import shlex

from orchestrator.config.observability import ExporterConfig, TelemetryConfig
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.errors import PlanError
from orchestrator.engines.registry import get_role_engines
from orchestrator.model.instruments import ExporterMapping, NodeUrls, PowerExporterSpec, PowerSpec
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.instruments import exporters
from orchestrator.planner.phases import DeploymentPlan

_MAX_INTERVAL_MS = 3000
_POWER_INTERVAL_MS = 100
_NVSWITCH_COUNTERS_FILE = "dcgm-counters-nvswitch.csv"
_NVSWITCH_COUNTERS = "DCGM_FI_DEV_GPU_TEMP, gauge, GPU temperature (C).\n" + "".join(
    f"DCGM_FI_DEV_NVSWITCH_POWER_{rail}, gauge, NVSwitch {rail} rail power (W).\n" for rail in ("VDD", "DVDD", "HVDD")
)


def add_power_sampling(builder: PlanBuilder, deployment: DeploymentPlan) -> PowerSpec | None:
    """Add the exporters' steps, if the recipe uses an exporter."""
    inputs = builder.inputs
    config = inputs.recipe.telemetry or TelemetryConfig()
    uses_gpus = not inputs.cluster.fake_gpus and any(
        not engine.is_simulated for engine in get_role_engines(inputs.recipe).values()
    )
    if not (config.enabled if "enabled" in config.given else uses_gpus):
        return None
    # Without workers, the GPUs under test are all those on the nodes that services own.
    pools = () if deployment.workers else tuple((name, tuple(nodes)) for name, nodes in inputs.layout.pools.items())
    if not (deployment.workers or pools):
        if config.required:
            raise PlanError(
                "power is required, but neither a worker nor a service has GPUs to sample",
                at=("telemetry", "required"),
                hint="Give the service that uses GPUs its own `nodes`, or remove `required`.",
            )
        return None
    if config.collect_interval_ms > _MAX_INTERVAL_MS:
        raise PlanError(
            f"samples {config.collect_interval_ms} ms apart are too few to give a point's energy",
            at=("telemetry", "collect_interval_ms"),
            hint=f"Use at most {_MAX_INTERVAL_MS} ms.",
        )
    exporter = _get_exporter(config, "dcgm_exporter", inputs.cluster.default_gpu_exporter)
    nvswitch_exporter = _get_exporter(config, "nvswitch_exporter", inputs.cluster.default_nvswitch_exporter)
    return PowerSpec(
        directory=exporters.check_subdirectory(config.storage_subdir, ("telemetry", "storage_subdir")),
        interval_s=config.collect_interval_ms / 1000,
        is_requested=config.enabled,
        required=config.required,
        startup_timeout_s=config.startup_timeout_seconds,
        request_timeout_s=config.request_timeout_seconds,
        closing_timeout_s=config.collector_join_timeout_seconds or PowerSpec().closing_timeout_s,
        pools=pools,
        concurrencies=tuple(dict.fromkeys(inputs.recipe.benchmark.concurrencies)),
        check_clocks=config.clock_sync_check,
        exporter=_add_gpu_exporters(builder, exporter, deployment, critical=config.required) if exporter else None,
        nvswitch_urls=_add_nvswitch_exporters(builder, nvswitch_exporter, deployment) if nvswitch_exporter else (),
    )


def build_gpu_program(
    inputs: PlanInputs, config: ExporterConfig, interval_ms: object, at: KeyPath
) -> exporters.ExporterProgram:
    """`interval_ms` is the sampling interval in DCGM's default command."""
    command = f"dcgm-exporter --collect-interval={interval_ms} --address :{{port}}" if config.kind == "dcgm" else ""
    return replace(exporters.build_configured_program(inputs, "dcgm-exporter", config, command, at), needs_gpus=True)


def _get_exporter(config: TelemetryConfig, key: str, default: ExporterConfig | None) -> ExporterConfig | None:
    """An explicit null declines the cluster's default."""
    return (getattr(config, key) if key in config.given else default) if config.enabled else None


def _add_gpu_exporters(
    builder: PlanBuilder, config: ExporterConfig, deployment: DeploymentPlan, *, critical: bool
) -> PowerExporterSpec:
    inputs, at = builder.inputs, ("telemetry", "dcgm_exporter")
    mapping = _build_mapping(config, at)
    program = build_gpu_program(inputs, config, _POWER_INTERVAL_MS, at)
    nodes = exporters.list_compute_nodes(inputs.layout)
    return PowerExporterSpec(
        urls=exporters.add_exporters(builder, program, nodes, deployment.setup_steps, critical=critical),
        image=builder.containers.resolve_reference(program.image),
        command=config.command or shlex.join(program.argv).replace("':{port}'", ":{port}"),
        mapping=mapping,
    )


def _build_mapping(config: ExporterConfig, at: KeyPath) -> ExporterMapping:
    mapping, labels, metrics = ExporterMapping(), config.gpu_labels, config.gpu_metrics
    if config.kind == "custom":
        if not (labels and metrics):
            raise PlanError(
                "an exporter of `kind: custom` has no default labels or metrics",
                at=at,
                hint="Give `gpu_labels` and `gpu_metrics`.",
            )
        mapping = ExporterMapping(extra_metrics=(), extra_labels=())
    if labels:
        mapping = replace(
            mapping, index_label=labels.index, identity_label=labels.identity, instance_labels=labels.instance
        )
    if metrics:
        mapping = replace(
            mapping,
            power_metric=metrics.power.metric,
            power_scope=metrics.power.scope,
            utilization_metric=metrics.gpu_util.metric if metrics.gpu_util else None,
            sm_active_metric=metrics.sm_active.metric if metrics.sm_active else None,
            temperature_metric=metrics.temperature.metric if metrics.temperature else None,
        )
    return replace(
        mapping,
        extra_metrics=mapping.extra_metrics if config.gpu_extra_metrics is None else config.gpu_extra_metrics,
        extra_labels=mapping.extra_labels if config.gpu_extra_labels is None else config.gpu_extra_labels,
    )


def _add_nvswitch_exporters(builder: PlanBuilder, config: ExporterConfig, deployment: DeploymentPlan) -> NodeUrls:
    """Only the node's own DCGM host engine, which runs as root, can read the switches."""
    command = (
        "dcgm-exporter --collect-interval=1000 --address :{port} -r localhost:5555"
        f" -f {exporters.get_log_directory(builder, config)}/{_NVSWITCH_COUNTERS_FILE}"
    )
    if not config.command:
        builder.files[_NVSWITCH_COUNTERS_FILE] = _NVSWITCH_COUNTERS
    at = ("telemetry", "nvswitch_exporter")
    program = exporters.build_configured_program(builder.inputs, "nvswitch-exporter", config, command, at)
    nodes = exporters.list_compute_nodes(builder.inputs.layout)
    return exporters.add_exporters(builder, program, nodes, deployment.setup_steps, is_scraped=False)
