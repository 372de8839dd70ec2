"""Steps that run once on the nodes themselves: `host_setup`, and the copy of the model to local disk."""

from orchestrator.engines.context import ExecutionContext
from orchestrator.model import placeholders
from orchestrator.model.plan import Step
from orchestrator.planner.builder import PlanBuilder
lazy from orchestrator.images.staging import build_staging_argv


def add_host_setup(builder: PlanBuilder) -> tuple[str, ...]:
    """Add a step for each node, so that a failure names the node. Return the names of the setup steps."""
    config = builder.inputs.recipe.host_setup or builder.inputs.cluster.default_host_setup
    if config is None:
        return ()
    setup_steps = []
    layout = builder.inputs.layout
    for node in layout.worker_nodes if config.nodes == "workers" else range(layout.node_count):
        for name, commands in (("host-setup", config.commands), ("host-teardown", config.teardown)):
            if not commands:
                continue
            is_setup = name == "host-setup"
            is_critical = is_setup and not config.ignore_failure
            step = Step(
                name=f"{name}-{node}",
                role=name,
                nodes=(node,),
                argv=("bash", "-ec" if is_critical else "-c", "\n".join(commands)),
                log=f"{placeholders.format_host(node)}_{name.replace('-', '_')}.out",
                lifetime="task" if is_setup else "teardown",
                critical=is_critical,
                timeout_s=config.timeout_seconds,
            )
            builder.add_step(step, ExecutionContext())
            if is_setup:
                setup_steps.append(step.name)
    return tuple(setup_steps)


def add_model_staging(builder: PlanBuilder, after: tuple[str, ...]) -> dict[int, str]:
    """Return, by worker node, the step that copies the model to that node's disk."""
    target = builder.containers.staged_model_directory
    if not target:
        return {}
    argv = tuple(build_staging_argv(builder.inputs.cluster.build_site_settings().python, placeholders.MODEL, target))
    steps = {}
    for node in sorted({node for worker in builder.inputs.layout.workers for node in worker.nodes}):
        step = Step(
            name=f"stage-{node}",
            role="stage",
            nodes=(node,),
            argv=argv,
            log=f"{placeholders.format_host(node)}_stage_model.out",
            after=after,
            lifetime="task",
        )
        steps[node] = builder.add_step(step, ExecutionContext())
    return steps
