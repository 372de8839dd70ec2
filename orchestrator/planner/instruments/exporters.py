"""Builds the steps of Prometheus exporters: slurmserve's own, and those that a recipe or a cluster configures."""

import os
import shlex
from collections.abc import Iterable
from pathlib import PurePosixPath

from msgspec import Struct

from orchestrator.config.observability import ExporterConfig
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.context import ExecutionContext
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import format_url
from orchestrator.model import placeholders
from orchestrator.model.instruments import EXPORTER_ROLE, NodeUrls
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.containers import NO_IMAGE
from orchestrator.planner.expansion import fill_placeholders
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.placement import NodeLayout

BUILT_IN_PROGRAM = (placeholders.PYTHON, "-I", "-m", "orchestrator.exporters")


class ExporterProgram(Struct, frozen=True, kw_only=True):
    name: str
    argv: tuple[str, ...]
    """`{port}` stands for the exporter's port."""
    at: KeyPath
    image: str = NO_IMAGE
    port: int | None = None
    """The port of a command without `{port}`."""
    preferred_port: object = None
    """The port of a command with `{port}`, if no other step has it."""
    env: dict[str, str] | None = None
    needs_gpus: bool = False


def build_builtin_program(name: str, *arguments: str, at: KeyPath, preferred_port: object = None) -> ExporterProgram:
    argv = (*BUILT_IN_PROGRAM, name, "--port", "{port}", *arguments)
    return ExporterProgram(name=name, argv=argv, at=at, preferred_port=preferred_port)


def build_configured_program(
    inputs: PlanInputs, name: str, config: ExporterConfig, default_command: str, at: KeyPath
) -> ExporterProgram:
    """`config.binary` replaces the first word of `default_command`, which is empty if there is no default."""
    try:
        argv = shlex.split(config.command or default_command)
    except ValueError as error:
        raise PlanError(f"the command cannot be parsed: {error}", at=(*at, "command"), hint="Fix its quotes.") from None
    if config.binary and not config.command:
        argv[:1] = [resolve_binary(inputs, config.binary)]
    if not argv:
        raise PlanError("the exporter has nothing to run", at=at, hint="Give it a `command` or a `binary`.")
    image = NO_IMAGE if config.binary else config.container_image or NO_IMAGE
    return ExporterProgram(name=name, argv=tuple(argv), at=at, image=image, port=config.port)


def resolve_binary(inputs: PlanInputs, binary: str) -> str:
    """A bare name is left for PATH, and any other relative path starts at the srt-slurm checkout."""
    return os.path.join(inputs.cluster.srtctl_root or "", binary) if "/" in binary else binary


def get_log_directory(builder: PlanBuilder, config: ExporterConfig) -> str:
    """Return the path at which the exporter sees the log directory."""
    is_on_host = config.binary or builder.containers.resolve_reference(config.container_image or NO_IMAGE) == NO_IMAGE
    return placeholders.LOGS if is_on_host else "/logs"


def list_compute_nodes(layout: NodeLayout) -> list[int]:
    """Return the nodes of the workers and of the services' pools."""
    groups = (layout.worker_nodes if layout.workers else (), *layout.pools.values())
    return sorted({node for nodes in groups for node in nodes})


def check_subdirectory(name: str, at: KeyPath) -> str:
    """Return `name` normalized. Raise PlanError if it is not below the log directory."""
    directory = PurePosixPath(name)
    if directory.is_absolute() or ".." in directory.parts or not directory.parts:
        raise PlanError(
            f"{name!r} is not a subdirectory of the log directory", at=at, hint="Write a name such as `power`."
        )
    return str(directory)


def add_exporters(
    builder: PlanBuilder,
    program: ExporterProgram,
    nodes: Iterable[int],
    after: tuple[str, ...],
    *,
    critical: bool = False,
    is_scraped: bool = True,
) -> NodeUrls:
    """Add a step on each of `nodes`. Unless `is_scraped`, its metrics are not saved with each point's."""
    execution = ExecutionContext()
    if program.image != NO_IMAGE:
        # An exporter's image may have no bash, which the cluster's preamble needs.
        execution = replace(builder.containers.resolve_auxiliary(program.image, program.name), preamble=())
    # The recipe's other options divide a node's resources, and an exporter has to see all of them.
    options = {name: value for name, value in builder.inputs.recipe.srun_options.items() if "container-" in name}
    urls = []
    for node in nodes:
        name = f"{program.name}.{node}"
        port = _assign_port(builder, program, node, name)
        urls.append((node, f"{format_url(node, port)}/metrics"))
        step = Step(
            name=name,
            role=EXPORTER_ROLE,
            nodes=(node,),
            gpus=tuple(range(builder.inputs.layout.gpus_per_node)) if program.needs_gpus else (),
            argv=tuple(fill_placeholders(argument, {"port": port}) for argument in program.argv),
            env=program.env or {},
            log=f"telemetry_{program.name.replace('-', '_')}_{placeholders.format_host(node)}.out",
            srun_options=options,
            after=after,
            critical=critical,
            metrics_url=urls[-1][1] if is_scraped else None,
        )
        builder.add_step(step, execution)
    return tuple(urls)


def _assign_port(builder: PlanBuilder, program: ExporterProgram, node: int, step: str) -> str:
    # Sites often run an exporter of their own on the usual port, so this one takes a free port if it can.
    if any("{port}" in argument for argument in program.argv):
        return builder.ports.prefer_port(node, program.preferred_port, step)
    if program.port is None:
        raise PlanError("the exporter's port is unknown", at=program.at, hint="Give `port`, or use {port}.")
    return builder.ports.reserve_port(node, program.port, step, at=(*program.at, "port"))
