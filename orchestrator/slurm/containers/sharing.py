"""Makes the steps on a node share one container filesystem, which is unpacked and set up once."""

from orchestrator.model.containers import DEPLOYMENT_FILESYSTEM
from orchestrator.model.instruments import EXPORTER_ROLE
from orchestrator.model.plan import ContainerSpec, Plan, Step
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace

CREATOR_ROLE = "container"


def identify_container(container: ContainerSpec, prepared: PreparedArtifacts) -> str:
    """Return a key that is equal for the containers that share one filesystem on a node."""
    digest = prepared.images[container.image].digest
    return repr((container.shared_as, container.image, digest, container.setup_script))


def share_containers(plan: Plan) -> Plan:
    """Return `plan` with a task for each node and container, which creates the container before its users start.

    Pyxis treats a partly unpacked container as complete, so steps must not create it concurrently. Benchmark
    commands get a separate filesystem from the deployment, because they often install packages, unless the plan
    names their filesystem.
    """
    creators: dict[tuple[str, str, str | None, int], Step] = {}

    def share_step(step: Step, purpose: str) -> tuple[Step, tuple[str, ...]]:
        container = step.container
        if container is None:
            return step, ()
        container = replace(container, shared_as=container.shared_as or purpose)
        names = []
        for node in step.nodes:
            key = (container.shared_as, container.image, container.setup_script, node)
            if key not in creators:
                creators[key] = _build_creator_step(f"container-{len(creators)}", step, container, node)
            names.append(creators[key].name)
        return replace(step, container=container), tuple(names)

    # A setup script gets the variables and mounts of the node's first worker, where there is one.
    steps = {}
    for step in sorted(plan.steps, key=lambda step: step.worker is None):
        # An exporter's image may lack the `true` that a creator runs, and its failure to start must not end the job.
        is_shared = step.lifetime == "service" and step.role != EXPORTER_ROLE
        shared, creator_names = share_step(step, DEPLOYMENT_FILESYSTEM) if is_shared else (step, ())
        steps[step.name] = replace(shared, after=(*shared.after, *creator_names))
    points = tuple(
        replace(point, step=share_step(point.step, "benchmark")[0]) if point.step else point
        for point in plan.benchmark.points
    )
    prepare_step = plan.benchmark.prepare_step and share_step(plan.benchmark.prepare_step, "benchmark")[0]
    return replace(
        plan,
        steps=(*creators.values(), *(steps[step.name] for step in plan.steps)),
        benchmark=replace(plan.benchmark, points=points, prepare_step=prepare_step),
    )


def _build_creator_step(name: str, consumer: Step, container: ContainerSpec, node: int) -> Step:
    """Unpacking has no dependencies. A setup script gets the environment, mounts and dependencies of `consumer`."""
    task = Step(
        name=name,
        role=CREATOR_ROLE,
        nodes=(node,),
        argv=("true",),
        log=f"{name}.out",
        container=replace(container, mounts=(), workdir=None),
        srun_options=consumer.srun_options,
        lifetime="task",
    )
    if not container.setup_script:
        return task
    return replace(
        task,
        container=container,
        env=consumer.env,
        gpus=consumer.gpus,
        preamble=consumer.preamble,
        after=consumer.after,
    )
