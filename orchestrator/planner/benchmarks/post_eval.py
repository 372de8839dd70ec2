"""The evaluation of `lm-eval`, RUN_EVAL and EVAL_ONLY: a recipe's command, a workspace's, or lm-eval itself."""

from orchestrator.config.benchmark import PostEvalConfig
from orchestrator.engines.arguments import format_flags, normalize_flags
from orchestrator.engines.context import ExecutionContext
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.secret_names import is_secret_name
from orchestrator.planner.benchmarks.client import WorkloadContext, build_client_step
from orchestrator.planner.expansion import fill_placeholders, resolve_path

_WORKSPACE_MOUNT = "/infmax-workspace"
_DEFAULT_CONCURRENCY = 256
# Arguments: the workspace, the port and the results directory. The workspace outlives the job, so only
# files that this run wrote are taken from it.
_WORKSPACE_SCRIPT = """\
mkdir -p "$3" && touch "$3/.started" && cd "$1" || exit
port=$2 results=$3
source benchmarks/benchmark_lib.sh || exit
status=0
run_eval --framework lm-eval --port "$port" || status=$?
append_lm_eval_summary || true
for file in meta_env.json results*.json sample*.jsonl; do
    if [ -e "$file" ] && ! [ "$file" -ot "$results/.started" ]; then cp "$file" "$results/"; fi
done
rm "$results/.started"
exit $status
"""


def build_evaluation_point(context: WorkloadContext, *, is_required: bool) -> BenchmarkPoint:
    config = context.inputs.recipe.post_eval or PostEvalConfig()
    execution = context.builder.containers.resolve_auxiliary(config.container_image, "eval")
    node, port = context.deployment.public_node, context.deployment.public_port
    workspace, env = _find_workspace(context, execution), _build_env(context, config)
    results_directory = f"{execution.log_directory}/eval_results"
    if config.command:
        values = {"endpoint": context.deployment.public_url, "infmax_workspace": workspace or _WORKSPACE_MOUNT}
        argv = [fill_placeholders(argument, values) for argument in config.command]
    elif workspace and not (config.tasks or config.args):
        argv = ["bash", "-c", _WORKSPACE_SCRIPT, "eval", workspace, port, results_directory]
    else:
        argv = _build_lm_eval_command(context, config, results_directory, env["EVAL_CONC"])
    return BenchmarkPoint(
        name="lm-eval",
        # A workspace's scripts call the server on localhost.
        step=build_client_step(
            context, argv, name="eval", env=env, execution=execution, node=node, has_recipe_env=not config.command
        ),
        reader="custom" if config.command else "lm-eval",
        evaluates=True,
        required=is_required,
    )


def _build_lm_eval_command(
    context: WorkloadContext, config: PostEvalConfig, results_directory: str, concurrency: str
) -> list[str]:
    user_flags = {name.replace("-", "_"): value for name, value in normalize_flags(config.args).items()}
    model = (
        f"model={context.deployment.model_name},base_url={context.deployment.public_url}/v1/chat/completions,"
        f"num_concurrent={concurrency},timeout=1800,tokenized_requests=False"
    )
    flags = {
        "model": "local-chat-completions",
        "tasks": ",".join(config.tasks or ("gsm8k",)),
        "apply_chat_template": True,
        "log_samples": True,
        "output_path": f"{results_directory}/results.json",
        **user_flags,
        "model_args": f"{model},{user_flags['model_args']}" if "model_args" in user_flags else model,
    }
    return ["python3", "-m", "lm_eval", *format_flags(flags)]


def _find_workspace(context: WorkloadContext, execution: ExecutionContext) -> str | None:
    if execution.container:
        return (
            _WORKSPACE_MOUNT if any(mount.target == _WORKSPACE_MOUNT for mount in execution.container.mounts) else None
        )
    directory = context.inputs.request.env.get("INFMAX_WORKSPACE")
    return directory and resolve_path(directory, context.inputs.request.cwd)


def _build_env(context: WorkloadContext, config: PostEvalConfig) -> dict[str, str]:
    env = {**context.inputs.inherited_env, **context.inputs.recipe.environment}

    def get_first_value(*names: str, default: object) -> str:
        return next(filter(None, map(env.get, names)), str(default))

    concurrency = get_first_value(
        "EVAL_CONC", default=max(context.settings.concurrencies, default=_DEFAULT_CONCURRENCY)
    )
    dp_attention = get_first_value("DP_ATTENTION", "PREFILL_DP_ATTN", default="false")
    submitter_env = context.inputs.request.env
    common_env = {
        # A secret is inherited like every other variable, and stays out of the plan.
        **{
            name: submitter_env[name]
            for name in config.passthrough_env
            if name in submitter_env and not is_secret_name(name)
        },
        "MODEL_NAME": context.deployment.model_name,
        "EVAL_CONC": concurrency,
    }
    if config.command:
        return common_env
    # A workspace's scripts record the topology from these.
    return common_env | {
        "IS_MULTINODE": get_first_value("IS_MULTINODE", default="true"),
        "EVAL_CONCURRENT_REQUESTS": concurrency,
        "CONC": get_first_value("CONC", default=concurrency),
        "TP": get_first_value("TP", "PREFILL_TP", default=1),
        "EP_SIZE": get_first_value("EP_SIZE", "PREFILL_EP", default=1),
        "DP_ATTENTION": dp_attention,
        **{
            f"{role}_DP_ATTENTION": get_first_value(f"{role}_DP_ATTENTION", f"{role}_DP_ATTN", default=dp_attention)
            for role in ("PREFILL", "DECODE")
        },
    }
