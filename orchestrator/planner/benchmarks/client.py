"""What the benchmark types share: their context, and the step that runs a client command."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from orchestrator.config import benchmark
from orchestrator.config.recipe import Recipe
from orchestrator.engines.arguments import Flags, format_flags
from orchestrator.engines.context import ExecutionContext
from orchestrator.engines.errors import PlanError
from orchestrator.engines.ports import format_url
from orchestrator.frontends.context import WorkerEndpoint
from orchestrator.frontends.registry import FRONTENDS
from orchestrator.model import placeholders
from orchestrator.model.plan import CLIENTS_DIRECTORY, WORKER_ROLES, Step
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.instruments.cpu_power import list_cpu_power_urls
from orchestrator.planner.phases import DeploymentPlan
from orchestrator.planner.services import build_service_env
lazy from orchestrator.planner.instruments.profiling import build_client_env


class WorkloadContext(Struct, frozen=True):
    builder: PlanBuilder
    deployment: DeploymentPlan

    @property
    def inputs(self) -> PlanInputs:
        return self.builder.inputs

    @property
    def settings(self) -> benchmark.BenchmarkConfig:
        return self.inputs.recipe.benchmark

    def resolve_execution(self) -> ExecutionContext:
        """Return where the client runs, and add its image to the plan."""
        return self.builder.containers.resolve_auxiliary(self.settings.container_image, "client")


def list_concurrencies(context: WorkloadContext) -> Iterator[tuple[str, int]]:
    """Yield each point's name and concurrency."""
    if search := context.inputs.policy.search:
        yield "search", search.min_concurrency
        return
    occurrences: Counter[int] = Counter()
    for concurrency in context.settings.concurrencies:
        occurrences[concurrency] += 1
        suffix = f"-{occurrences[concurrency]}" if occurrences[concurrency] > 1 else ""
        yield f"c{concurrency}{suffix}", concurrency


def reject_search(context: WorkloadContext) -> None:
    if context.inputs.policy.search:
        raise PlanError(
            f"`policy.search` cannot drive {context.settings.type}",
            at=("policy", "search"),
            hint="Search with sa-bench or agentic, or remove `policy.search`.",
        )


def format_result_path(context: WorkloadContext, directory: str, concurrency: int) -> str:
    """Return sa-bench's path for a result. A rehearsal's goes to a directory that no script collects."""
    prefill, decode, agg = map(context.inputs.layout.count_role_gpus, WORKER_ROLES)
    gpus = f"{agg}" if agg else f"{prefill + decode}_ctx_{prefill}_gen_{decode}"
    directory = "rehearsal" if context.inputs.request.rehearse else directory
    return f"{directory}/results_concurrency_{concurrency}_gpus_{gpus}.json"


def build_script_command(context: WorkloadContext, client: str, flags: Flags) -> list[str]:
    """Return the command of the `in_image` script `client`, for a point whose `client` is that name."""
    path = f"{context.resolve_execution().log_directory}/{CLIENTS_DIRECTORY}/{client}.py"
    return ["python3", path, *format_flags(flags)]


def build_client_step(
    context: WorkloadContext,
    argv: Sequence[str],
    *,
    name: str = "benchmark",
    env: dict[str, str] | None = None,
    execution: ExecutionContext | None = None,
    node: int | None = None,
    has_recipe_env: bool = True,
) -> Step:
    """Return a step with the variables that describe the job to a client. It logs to `<name>.out`."""
    recipe, execution = context.inputs.recipe, execution or context.resolve_execution()
    step = Step(
        name=name,
        role="client",
        nodes=(context.inputs.layout.client_node if node is None else node,),
        argv=tuple(argv),
        env=_build_deployment_env(context, execution)
        | _build_instrument_env(context, execution)
        | (recipe.environment if has_recipe_env else {})
        | (env or {})
        | (_resolve_frontend_urls(context) if has_recipe_env else {}),
        log=f"{name}.out",
        lifetime="task",
    )
    return context.builder.configure_step(step, execution)


def list_metrics_urls(context: WorkloadContext) -> list[str]:
    engine_urls: list[str] = []
    kvbm_urls = []
    for endpoint in context.deployment.endpoints:
        placement = endpoint.placement
        step = context.builder.steps[placement.name]
        engine_urls += endpoint.metrics_urls
        if (port := step.env.get("DYN_KVBM_METRICS_PORT")) and placement.role != "decode":
            kvbm_urls.append(f"{format_url(placement.leader_node, port)}/metrics")
    return list(dict.fromkeys(engine_urls + kvbm_urls + list_cpu_power_urls(context.builder)))


def _list_listeners(recipe: Recipe, endpoint: WorkerEndpoint) -> list[tuple[str, str]]:
    """Return the IP address and the port of each server of a worker that a client can address."""
    if not endpoint.port:
        return []
    listeners = [(endpoint.placement.leader_node, endpoint.port)]
    if FRONTENDS[recipe.frontend.type].lists_every_server:
        listeners += [(server.node, server.port) for server in endpoint.servers[1:]]
    return [(placeholders.format_ip(node), port) for node, port in listeners]


def _build_deployment_env(context: WorkloadContext, execution: ExecutionContext) -> dict[str, str]:
    recipe, layout, deployment = context.inputs.recipe, context.inputs.layout, context.deployment
    env = {
        "SRT_FRONTEND_HOST": placeholders.format_ip(deployment.public_node),
        "SRT_FRONTEND_PORT": deployment.public_port,
        "SRTCTL_FRONTEND_TYPE": recipe.frontend.type,
        "SRT_GPUS_PER_NODE": str(layout.gpus_per_node),
        "SRT_WORKER_NODES": ",".join(map(placeholders.format_host, layout.worker_nodes)),
        "SLURMSERVE_URL": deployment.public_url,
        "SLURMSERVE_MODEL_NAME": deployment.model_name,
        "SLURMSERVE_MODEL": execution.model_directory,
        "SLURMSERVE_LOGS": execution.log_directory,
    }
    for role in WORKER_ROLES:
        endpoints = deployment.list_endpoints(role)
        if listeners := [listener for endpoint in endpoints for listener in _list_listeners(recipe, endpoint)]:
            env[f"SRT_{role.upper()}_IPS"] = ",".join(ip for ip, _ in listeners)
            env[f"SRT_{role.upper()}_ENDPOINTS"] = ",".join(f"{ip}:{port}" for ip, port in listeners)
    if metrics_urls := list_metrics_urls(context):
        env["AIPERF_SERVER_METRICS_URLS"] = ",".join(metrics_urls)
    env |= build_service_env(context.inputs, context.builder.steps)
    return env


def _resolve_frontend_urls(context: WorkloadContext) -> dict[str, str]:
    """Return `benchmark.env`. With client load balancing, add the frontends' URLs and replace references to them."""
    recipe, serving = context.inputs.recipe, context.deployment.serving
    env = recipe.benchmark.env
    references = [name for name, value in env.items() if value in ("$SRT_FRONTEND_URLS", "${SRT_FRONTEND_URLS}")]
    if serving and recipe.frontend.load_balancer == "client":
        return env | dict.fromkeys(("SRT_FRONTEND_URLS", *references), ",".join(serving.frontend_urls))
    if references:
        raise PlanError(
            f"{references[0]} refers to SRT_FRONTEND_URLS, which is not set",
            at=("benchmark", "env", references[0]),
            hint="Set `frontend.load_balancer: client`.",
        )
    return env


def _build_instrument_env(context: WorkloadContext, execution: ExecutionContext) -> dict[str, str]:
    telemetry, profiling, env = context.inputs.recipe.telemetry, context.inputs.recipe.profiling, {}
    if telemetry and telemetry.enabled:
        env["SRT_MEASUREMENT_WINDOW_DIR"] = f"{execution.log_directory}/{telemetry.storage_subdir}/windows"
    if profiling and profiling.type != "none":
        env |= build_client_env(context.builder, profiling, execution.log_directory)
    return env
