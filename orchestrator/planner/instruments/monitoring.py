"""The GPU, node and process exporters of `observability.tachometer`, whose metrics are saved for each point."""

from collections.abc import Iterator

from orchestrator.config.observability import ExporterConfig, TachometerConfig
from orchestrator.config.services import ServiceConfig
from orchestrator.model.instruments import PowerSpec
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.instruments import exporters
from orchestrator.planner.instruments.power import build_gpu_program
from orchestrator.planner.phases import DeploymentPlan
from orchestrator.planner.services import list_service_nodes, locate_service

_TACHOMETER_KEYS = ("observability", "tachometer")
_DCGM_IMAGE = "nvcr.io#nvidia/k8s/dcgm-exporter:3.3.9-3.6.1-ubuntu22.04"
_EXPORTER_TYPES = ("dcgm-exporter", "node-exporter", "process-exporter")
_PROCESS_GROUPS_FILE = "process-exporter.yml"
# The commands of the Prometheus projects' own exporters, for a recipe that names an image or a binary.
_DEFAULT_COMMANDS = {
    "node-exporter": "/bin/node_exporter --web.listen-address=:{port}",
    # Reading smaps locks a process's address space for seconds when it is large, which slows the engines.
    "process-exporter": "/bin/process-exporter -web.listen-address=:{port} -gather-smaps=false -config.path",
}
_PROCESS_GROUPS = 'process_names:\n- name: "{{.Comm}}"\n  cmdline:\n  - .+\n'


def has_default_monitoring(inputs: PlanInputs) -> bool:
    """Whether exporters and tracing run without being requested. A lab and a rehearsal measure no real engine."""
    return not (inputs.cluster.fake_gpus or inputs.request.rehearse)


def get_scrape_interval_s(inputs: PlanInputs) -> float | None:
    """Return None if metrics are saved only at the start and the end of each point."""
    observability, config = inputs.recipe.observability, _get_config(inputs)
    is_implied = has_default_monitoring(inputs) or bool(observability and (observability.enabled or config.given))
    is_enabled = is_implied if config.enabled is None else config.enabled
    return config.collect_interval_ms / 1000 if is_enabled else None


def add_monitoring(builder: PlanBuilder, deployment: DeploymentPlan, power: PowerSpec | None) -> None:
    """Add the implied exporters, and the declared ones without a `command`. None of them can fail the job."""
    inputs = builder.inputs
    declared_names = {service.name for service in inputs.recipe.services}
    for name, config in _list_implied_exporters(inputs):
        if name not in declared_names and not (name == "dcgm-exporter" and power and power.exporter):
            is_everywhere = name == "process-exporter"
            nodes = range(inputs.layout.node_count) if is_everywhere else exporters.list_compute_nodes(inputs.layout)
            at = (*_TACHOMETER_KEYS, name.replace("-", "_"))
            program = _build_program(builder, name, config, _get_config(inputs).collect_interval_ms, at)
            exporters.add_exporters(builder, program, nodes, deployment.setup_steps)
    for service in inputs.recipe.services:
        if service.enabled and service.type in _EXPORTER_TYPES and not service.command:
            program = _build_declared_program(builder, service)
            exporters.add_exporters(builder, program, list_service_nodes(inputs, service), deployment.setup_steps)


def _get_config(inputs: PlanInputs) -> TachometerConfig:
    observability = inputs.recipe.observability
    return (observability and observability.tachometer) or TachometerConfig()


def _list_implied_exporters(inputs: PlanInputs) -> Iterator[tuple[str, ExporterConfig]]:
    if get_scrape_interval_s(inputs) is None:
        return
    config = _get_config(inputs)
    has_defaults = config.default_exporters and (has_default_monitoring(inputs) or "default_exporters" in config.given)
    gpu_default = inputs.cluster.default_gpu_exporter
    if "default_gpu_exporter" in config.given:
        gpu_default = config.default_gpu_exporter
    for name, configured, default in (
        ("dcgm-exporter", config.dcgm_exporter, gpu_default),
        ("node-exporter", config.node_exporter, ExporterConfig()),
        ("process-exporter", config.process_exporter, ExporterConfig()),
    ):
        if exporter := configured or (default if has_defaults else None):
            yield name, exporter


def _build_program(
    builder: PlanBuilder, name: str, config: ExporterConfig, interval_ms: object, at: tuple[str | int, ...]
) -> exporters.ExporterProgram:
    if name == "dcgm-exporter":
        return build_gpu_program(builder.inputs, config, interval_ms, at)
    if not (config.container_image or config.binary or config.command):
        return exporters.build_builtin_program(name, at=at, preferred_port=config.port)
    program = exporters.build_configured_program(builder.inputs, name, config, _DEFAULT_COMMANDS[name], at)
    if name == "process-exporter":
        builder.files[_PROCESS_GROUPS_FILE] = _PROCESS_GROUPS
        if not config.command:
            path = f"{exporters.get_log_directory(builder, config)}/{_PROCESS_GROUPS_FILE}"
            program = replace(program, argv=(*program.argv, path))
    return program


def _build_declared_program(builder: PlanBuilder, service: ServiceConfig) -> exporters.ExporterProgram:
    inputs, options = builder.inputs, service.options
    config = ExporterConfig(container_image=service.container, binary=options.get("binary"))
    if service.type == "dcgm-exporter" and not service.container:
        config = inputs.cluster.default_gpu_exporter or ExporterConfig(container_image=_DCGM_IMAGE)
    at = locate_service(inputs, service)
    program = _build_program(builder, service.type, config, options.get("collect_interval_ms", 1000), at)
    is_built_in = program.argv[0] == exporters.BUILT_IN_PROGRAM[0]
    if service.args and is_built_in:
        message = f"service {service.name} runs slurmserve's own exporter, so its `args` have no effect"
        builder.add_warning(message, (*at, "args"))
    return replace(
        program,
        name=f"service-{service.name}",
        argv=(*program.argv, *(() if is_built_in else service.args)),
        env=service.env,
        preferred_port=options.get("port"),
    )
