"""Sampling of CPU power, through an exporter on each compute node."""

from orchestrator.engines.errors import PlanError
from orchestrator.model.instruments import CpuPowerSpec
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.instruments import exporters
from orchestrator.planner.phases import DeploymentPlan

_PROGRAM_NAME = "cpu-power"


def add_cpu_power_sampling(builder: PlanBuilder, deployment: DeploymentPlan) -> tuple[CpuPowerSpec, ...]:
    """Add the exporters of `telemetry.cpu_power_exporter` and of `telemetry.cpu_power`, which are independent."""
    config, nodes = builder.inputs.recipe.telemetry, exporters.list_compute_nodes(builder.inputs.layout)
    if config and config.cpu_power and config.cpu_power.required and not (config.enabled and config.cpu_power.enabled):
        raise PlanError(
            "CPU power is required, but it is not sampled",
            at=("telemetry", "cpu_power", "required"),
            hint="Set `telemetry.enabled` and `telemetry.cpu_power.enabled`, or remove `required`.",
        )
    if not (config and config.enabled and nodes):
        return ()
    specs = []
    if exporter := config.cpu_power_exporter:
        program = exporters.build_builtin_program(
            _PROGRAM_NAME,
            _format_source_flag(exporter.source),
            f"--interval={config.collect_interval_ms / 1000:g}",
            at=("telemetry", "cpu_power_exporter"),
            preferred_port=exporter.port,
        )
        spec = CpuPowerSpec(
            urls=exporters.add_exporters(builder, program, nodes, deployment.setup_steps),
            directory=f"{config.storage_subdir}/cpu",
            interval_s=config.collect_interval_ms / 1000,
            request_timeout_s=config.request_timeout_seconds,
            startup_timeout_s=config.startup_timeout_seconds,
        )
        specs.append(spec)
    if (collector := config.cpu_power) and collector.enabled:
        at = ("telemetry", "cpu_power", "storage_subdir")
        directory = exporters.check_subdirectory(collector.storage_subdir, at)
        if directory in (config.storage_subdir, *(spec.directory for spec in specs)):
            raise PlanError(f"{directory!r} holds other samples", at=at, hint="Write a name such as `cpu_power`.")
        program = exporters.build_builtin_program(
            _PROGRAM_NAME,
            _format_source_flag(collector.source),
            f"--interval={collector.sample_interval_seconds:g}",
            at=at[:-1],
        )
        program = replace(program, name="cpu-collector")
        spec = CpuPowerSpec(
            urls=exporters.add_exporters(builder, program, nodes, deployment.setup_steps, is_scraped=False),
            directory=directory,
            interval_s=collector.sample_interval_seconds,
            request_timeout_s=config.request_timeout_seconds,
            startup_timeout_s=collector.startup_timeout_seconds,
            required=collector.required,
        )
        specs.append(spec)
    return tuple(specs)


def _format_source_flag(source: str) -> str:
    return f"--source={'acpi' if source == 'auto' else source}"


def list_cpu_power_urls(builder: PlanBuilder) -> list[str]:
    """Return the metrics URLs of `telemetry.cpu_power_exporter` on the workers' nodes."""
    nodes = sorted({node for worker in builder.inputs.layout.workers for node in worker.nodes})
    steps = (builder.steps.get(f"{_PROGRAM_NAME}.{node}") for node in nodes)
    return [step.metrics_url for step in steps if step and step.metrics_url]
