"""Turns each worker into steps: its engine's commands, and the environment that all engines share."""

import shlex
from collections import defaultdict

from orchestrator.config.roles import RoleConfig
from orchestrator.engines.arguments import parse_flags
from orchestrator.engines.context import DeploymentContext, WorkerContext
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import format_url
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.sidecar import (
    build_sidecar_command,
    build_sidecar_preamble,
    format_sidecar_name,
)
from orchestrator.engines.specs import ProcessSpec, WorkerSpec
from orchestrator.frontends.context import WorkerEndpoint
from orchestrator.model import placeholders
from orchestrator.model.plan import ReadinessProbe, Step, WorkerPlan, WorkerRestartPolicy
from orchestrator.model.records import replace
from orchestrator.planner import mooncake, synthetic
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.discovery import build_address_env
from orchestrator.planner.expansion import fill_format_string
from orchestrator.planner.host_tasks import add_model_staging
from orchestrator.planner.phases import Prerequisites
from orchestrator.planner.tracing import build_tracing_env

# The request handler logs two lines for each request at `info`.
_DYNAMO_LOG_FILTER = "info,dynamo_runtime::pipeline::network::ingress::push_handler=warn"
_SYSTEM_PORT = "DYN_SYSTEM_PORT"


def add_workers(
    builder: PlanBuilder,
    deployment: DeploymentContext,
    prerequisites: Prerequisites,
    *,
    is_public: bool,
    builds_commands: bool,
) -> tuple[tuple[WorkerPlan, ...], tuple[WorkerEndpoint, ...]]:
    """`is_public` means that the only worker's own server takes the public port.

    A worker with an error gets a step without a command, on which the other parts of the recipe are checked.
    Unless `builds_commands`, every worker does.
    """
    recipe, layout, containers = builder.inputs.recipe, builder.inputs.layout, builder.containers
    staging_steps = add_model_staging(builder, prerequisites.setup_steps)
    roles = recipe.roles.get_present()
    executions = {name: containers.resolve_serving(role.container, is_worker=True) for name, role in roles.items()}
    references = {name: containers.resolve_reference(role.container) for name, role in roles.items()}
    workers_by_node: dict[int, list[str]] = defaultdict(list)
    workers, endpoints = [], []
    for placement in layout.workers:
        role = roles[placement.role]
        context = WorkerContext(
            deployment=deployment,
            placement=placement,
            role=role,
            settings=recipe.get_engine(role),
            execution=executions[placement.role],
            image_reference=references[placement.role],
            env=role.env | recipe.environment,
            is_public=is_public,
            head_node=layout.head_node,
            placements=layout.workers,
        )
        with builder.collector.collect_error():
            mooncake.check_role_config(context)
        spec = WorkerSpec(processes=[ProcessSpec(nodes=placement.nodes, gpus=placement.gpus, argv=[])])
        if builds_commands:
            with builder.collector.collect_error():
                spec = ENGINES[context.settings.type].build_worker(context)
        builder.files |= {name: render() for name, render in spec.files.items() if name not in builder.files}
        after = (*prerequisites.after, *(staging_steps[node] for node in placement.nodes if staging_steps))
        earlier_workers = workers_by_node[placement.leader_node]
        if batch_size := spec.start_batch_size:
            after += tuple(earlier_workers[: len(earlier_workers) // batch_size * batch_size][-batch_size:])
        worker, endpoint = _add_worker(builder, context, spec, replace(prerequisites, after=after))
        earlier_workers.append(next((name for name in worker.steps if builder.steps[name].ready), worker.name))
        workers.append(worker)
        endpoints.append(endpoint)
    return tuple(workers), tuple(endpoints)


def _add_worker(
    builder: PlanBuilder, context: WorkerContext, spec: WorkerSpec, prerequisites: Prerequisites
) -> tuple[WorkerPlan, WorkerEndpoint]:
    placement = context.placement
    with builder.collector.collect_error():
        _check_kvbm(context, spec)
    shared_env = {"HEAD_NODE_IP": placeholders.format_ip(builder.inputs.layout.head_node)} | _build_kvbm_env(context)
    steps, sidecars, metrics_urls = [], [], []
    for rank, process in enumerate(spec.processes):
        process = replace(process, default_env=shared_env | spec.cache.reset_env | process.default_env)
        steps.append(step := _build_engine_step(builder, context, spec, process, rank, prerequisites))
        metrics_url = step.metrics_url
        if process.sidecar:
            sidecars.append(_build_sidecar_step(builder, context, spec, process, step, prerequisites))
            metrics_url = metrics_url or sidecars[-1].metrics_url
        metrics_urls += [metrics_url] if metrics_url else []
    step_names = tuple(builder.add_step(step, context.execution) for step in (*steps, *sidecars))

    reset_path = spec.cache.reset_path
    reset_urls = tuple(f"{step.url}{reset_path}" for step in steps if reset_path and step.url)
    worker = WorkerPlan(
        role=placement.role,
        index=placement.index,
        engine=context.settings.type,
        steps=step_names,
        gpus=placement.gpu_count,
        instances=sum(process.instance_count for process in spec.processes),
        has_gateway=spec.has_gateway,
        restart=_build_restart(context.role),
        flush_urls=(reset_urls or None) if spec.cache.is_enabled else (),
        flush_body=spec.cache.reset_body,
    )
    servers = tuple(process.server for process in spec.processes if process.server)
    return worker, WorkerEndpoint(
        placement=placement,
        port=_find_client_port(context, spec.processes[0], (sidecars or steps)[0]),
        scheme=servers[0].scheme if servers else "http",
        servers=servers,
        connectors=spec.connectors,
        steps=step_names,
        metrics_urls=tuple(metrics_urls),
    )


def _find_client_port(context: WorkerContext, leader: ProcessSpec, dynamo_step: Step) -> str:
    """Return the port by which a benchmark knows the worker. Empty if the worker only connects to its router."""
    if context.launch_mode == "dynamo_worker":
        return dynamo_step.env[_SYSTEM_PORT]
    if context.launch_mode == "sidecar":
        return leader.port or leader.metrics_port or dynamo_step.env.get(_SYSTEM_PORT, "")
    if leader.server is None or leader.server.scheme == "tcp":
        return ""
    return leader.port or "" if context.deployment.requirements.uses_native_grpc else leader.server.port


def _build_engine_step(
    builder: PlanBuilder,
    context: WorkerContext,
    spec: WorkerSpec,
    process: ProcessSpec,
    rank: int,
    prerequisites: Prerequisites,
) -> Step:
    inputs, placement, node = builder.inputs, context.placement, process.nodes[0]
    name = f"{placement.name}-r{rank}" if rank else placement.name
    default_env, generated_env = dict(process.default_env), dict(process.env)
    port, metrics_port = process.port, process.metrics_port or process.port
    if context.launch_mode == "dynamo_worker":
        default_env = _build_dynamo_env(builder, context, prerequisites, node) | default_env
        generated_env[_SYSTEM_PORT] = metrics_port = _allocate_system_port(context, node)
        # A rank that does not register may run no server at all.
        port = metrics_port if process.instance_count else None
    elif context.launch_mode == "native":
        default_env = build_tracing_env(inputs.recipe, placement.role, context.execution) | default_env
    if len(process.gpus) < inputs.layout.gpus_per_node and not spec.selects_gpus and not placement.uneven_gpus:
        generated_env[inputs.cluster.visible_devices_env] = ",".join(map(str, process.gpus))
    if prerequisites.mooncake:
        default_env["MOONCAKE_LOCAL_HOSTNAME"] = placeholders.format_ip(node)
        with builder.collector.collect_error():
            generated_env |= mooncake.configure_client(builder, context, process, prerequisites.mooncake)
    unset_variables = [name for name in process.unset_variables if name in inputs.inherited_env]
    unset_variables += synthetic.list_variables_to_unset(inputs)
    preamble = (f"unset {' '.join(unset_variables)}",) if unset_variables else ()
    url = format_url(node, port) if port else None
    has_metrics = metrics_port and process.exports_metrics
    log_suffix = f"_r{rank}" if len(spec.processes) > len(placement.nodes) else ""
    return Step(
        name=name,
        role=placement.role,
        worker=placement.index,
        rank=rank,
        nodes=process.nodes,
        gpus=process.gpus,
        uneven_gpus=placement.uneven_gpus,
        argv=(*process.argv, *_get_extra_arguments(context)) if process.argv else (),
        env=_merge_env(builder, context, process, default_env, generated_env),
        log=f"{placeholders.format_host(node)}_{placement.role}_w{placement.index}{log_suffix}.out",
        tasks=process.task_count,
        mpi=process.mpi,
        srun_options=_merge_srun_options(context, process),
        preamble=(*preamble, *_build_module_cache_preamble(context, process, name), *process.preamble),
        after=prerequisites.after,
        ready=_build_probes(context, spec, process, url),
        critical=context.role.critical,
        url=url,
        metrics_url=f"{format_url(node, metrics_port or '')}{spec.metrics_path}" if has_metrics else None,
    )


def _get_extra_arguments(context: WorkerContext) -> tuple[str, ...]:
    """Return the role's `extra_args`, unless they are for a program that this worker does not run."""
    program, role_name = ENGINES[context.settings.type].extra_args_program, context.placement.role
    if program and context.launch_mode != "native" and context.role.extra_args:
        message = f"{role_name}: `extra_args` are for {program}, and are not used under Dynamo"
        context.deployment.add_warning(message, ("roles", role_name, "extra_args"))
        return ()
    return context.role.extra_args


def _build_sidecar_step(
    builder: PlanBuilder,
    context: WorkerContext,
    spec: WorkerSpec,
    process: ProcessSpec,
    engine_step: Step,
    prerequisites: Prerequisites,
) -> Step:
    """The step starts with its engine's, and belongs to the same worker, so that the two restart together."""
    assert process.sidecar
    node = process.nodes[0]
    # One step has one environment, so a sidecar on each of several nodes cannot be told its address.
    address_node = None if process.sidecar.runs_on_followers and len(process.nodes) > 1 else node
    default_env = _build_dynamo_env(builder, context, prerequisites, address_node)
    port = _allocate_system_port(context, node)
    url = format_url(node, port)
    engine_env = {name: value for name, value in engine_step.env.items() if not name.endswith("_VISIBLE_DEVICES")}
    return replace(
        engine_step,
        name=format_sidecar_name(engine_step.name),
        gpus=(),
        uneven_gpus=(),
        argv=build_sidecar_command(context, process.sidecar),
        env=default_env | engine_env | {_SYSTEM_PORT: port},
        log=f"{engine_step.log.removesuffix('.out')}_sidecar.out",
        tasks=len(process.nodes),
        mpi=None,
        srun_options=context.deployment.recipe.srun_options | context.role.srun_options,
        preamble=build_sidecar_preamble(context, process.sidecar, process.nodes),
        ready=(ReadinessProbe(kind="http", target=f"{url}/health"),) if spec.start_batch_size else (),
        url=url,
        metrics_url=f"{url}/metrics",
    )


def _allocate_system_port(context: WorkerContext, node: int) -> str:
    return context.deployment.ports.prefer_port(node, context.env.get(_SYSTEM_PORT), context.placement.name)


def _build_dynamo_env(
    builder: PlanBuilder, context: WorkerContext, prerequisites: Prerequisites, node: int | None
) -> dict[str, str]:
    env = prerequisites.discovery_env | ({} if node is None else build_address_env(builder.inputs, node))
    env["DYN_LOG"] = _DYNAMO_LOG_FILTER
    return env | build_tracing_env(builder.inputs.recipe, context.placement.role, context.execution)


def _merge_srun_options(context: WorkerContext, process: ProcessSpec) -> dict[str, str]:
    role_name = context.placement.role
    options = process.srun_options | context.deployment.recipe.srun_options | context.role.srun_options
    # The supervisor distributes the ranks of such a step itself, so that rank 0 is on its first node.
    if process.mpi and len(process.nodes) > 1 and options.pop("distribution", "arbitrary") != "arbitrary":
        parent_keys = ("roles", role_name) if "distribution" in context.role.srun_options else ()
        context.deployment.add_warning(
            f"{role_name}: ranks follow the order of a worker's nodes; `distribution` is not used",
            (*parent_keys, "srun_options", "distribution"),
        )
    return options


def _build_module_cache_preamble(context: WorkerContext, process: ProcessSpec, step_name: str) -> tuple[str, ...]:
    """Give a process that shares its node a private directory for a model's remote code, unless it has one.

    Steps on a node share one container. transformers copies that code into the cache without a lock, so
    a process that starts at the same moment may import a partial file.
    """
    if len(process.gpus) >= context.deployment.gpus_per_node or ENGINES[context.settings.type].is_simulated:
        return ()
    directory = shlex.quote(f"{context.execution.scratch_directory}/hf-modules/{step_name}")
    return (f"export HF_MODULES_CACHE=${{HF_MODULES_CACHE:-{directory}}}",)


def _build_probes(
    context: WorkerContext, spec: WorkerSpec, process: ProcessSpec, url: str | None
) -> tuple[ReadinessProbe, ...]:
    """A process that registers with Dynamo needs a probe only if later workers wait for it."""
    server = process.server
    if server and server.scheme == "grpc":
        return (ReadinessProbe(kind="tcp", target=server.address),)
    is_probed = server is not None or (context.launch_mode == "dynamo_worker" and spec.start_batch_size)
    return (ReadinessProbe(kind="http", target=f"{url}/health"),) if is_probed and url else ()


def _merge_env(
    builder: PlanBuilder,
    context: WorkerContext,
    process: ProcessSpec,
    default_env: dict[str, str],
    generated_env: dict[str, str],
) -> dict[str, str]:
    """The recipe's variables override `default_env`. `generated_env` overrides both, with a warning."""
    inputs, node, role_name = builder.inputs, process.nodes[0], context.placement.role
    user_env = context.env
    # One MPI step has one environment for all of its nodes.
    if not process.mpi:
        substitutions = {
            "node": placeholders.format_host(node),
            "node_id": str(node - inputs.layout.worker_nodes.start),
        }
        user_env = {name: fill_format_string(value, substitutions) for name, value in user_env.items()}
    for name, value in user_env.items():
        if name in process.unset_variables or generated_env.get(name, value) != value:
            is_global = name in inputs.recipe.environment
            builder.add_warning(
                f"{role_name}: {name} follows from the topology; the recipe's value is not used",
                ("environment", name) if is_global else ("roles", role_name, "env", name),
            )
    env = default_env | user_env | generated_env
    return {name: value for name, value in env.items() if name not in process.unset_variables}


def _check_kvbm(context: WorkerContext, spec: WorkerSpec) -> None:
    deployment, role_name = context.deployment, context.placement.role
    if not deployment.uses_dynamo or deployment.dynamo.has_kvbm or not ENGINES[context.settings.type].supports_kvbm:
        return
    flags = parse_flags((*spec.processes[0].argv, *_get_extra_arguments(context)))
    connector = flags.get("connector") or context.get_variable("DYN_CONNECTOR") or ""
    if "kvbm" in connector.lower() or '"DynamoConnector"' in flags.get("kv-transfer-config", ""):
        raise PlanError(
            f"{role_name}: Dynamo {deployment.dynamo_version} has no KV block manager (KVBM)",
            at=("roles", role_name),
            hint="Use another connector, or pin Dynamo 1.7 or earlier.",
        )


def _build_kvbm_env(context: WorkerContext) -> dict[str, str]:
    """Return the variables that point the ranks of a worker to its KV block manager."""
    if context.env.get("DYN_CONNECTOR", "").lower() != "kvbm":
        return {}
    node = context.placement.leader_node
    names = ("DYN_KVBM_LEADER_ZMQ_PUB_PORT", "DYN_KVBM_LEADER_ZMQ_ACK_PORT")
    env = {name: context.deployment.ports.allocate_port(node) for name in names}
    return env | (
        {"DYN_KVBM_LEADER_ZMQ_HOST": placeholders.format_ip(node)} if len(context.placement.nodes) > 1 else {}
    )


def _build_restart(role: RoleConfig) -> WorkerRestartPolicy | None:
    restart = role.restart
    if restart is None or restart.policy == "never":
        return None
    return WorkerRestartPolicy(
        on=restart.policy,
        max_restarts=restart.max_restarts,
        backoff_s=restart.backoff_seconds,
        max_backoff_s=restart.max_backoff_seconds,
    )
