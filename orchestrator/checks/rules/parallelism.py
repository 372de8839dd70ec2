"""Checks the workers' parallelism flags against their GPUs, their nodes and each other."""

from orchestrator.checks.context import CheckContext
from orchestrator.checks.registry import RuleResults, RuleViolation, make_error, make_warning, rule
from orchestrator.engines.arguments import normalize_flag_name, parse_number
from orchestrator.frontends.registry import uses_dynamo
from orchestrator.model.instruments import EXPORTER_ROLE

_MIN_CHUNK_TOKENS = 2048
_DEEPEP_MAX_TOKENS = 1024
# For each all-to-all backend: its name, the variable that sizes its dispatch buffer, and the default size.
_DISPATCHERS = {
    "deepep": ("DeepEP", "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", 128),
    "flashinfer": ("FlashInfer", "SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK", 1024),
}


@rule("dp-ranks")
def check_dp_ranks(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        dp, per_rank = role.args.get_size("dp"), role.args.get_size("tp") * role.args.get_size("pp")
        if role.engine.name != "vllm" or not role.args.get_value("dp") or not uses_dynamo(context.recipe):
            continue
        if per_rank == 1 and dp >= role.gpus_per_worker:
            continue
        engine = context.recipe.get_engine(role.config)
        message = (
            f"`dp_launch_mode: per_gpu` gives each of {role.name}'s {role.gpus_per_worker} GPUs a "
            f"data-parallel rank, but TP{role.args.get_size('tp')} x DP{dp} has {dp}: vLLM stops with "
            f'"data_parallel_rank must be in range [0,{dp})"'
        )
        if engine.dp_launch_mode == "per_gpu":
            yield make_error(
                role.locate_arg("dp"), message, "Make DP x TP x PP equal a worker's GPUs, with `per_node`."
            )
        elif dp > 1 and context.schema == 1 and "dp_launch_mode" not in engine.given:
            message += ". That mode is the default of srtctl before 1.0.68; slurmserve uses `per_node`"
            yield make_warning(
                role.locate_arg("dp"), message, "Set `dp_launch_mode: per_node`, to get the same behavior from both."
            )


@rule("gpu-count")
def check_gpu_count(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        gpu_count, rank_count = role.gpus_per_worker, role.parallelism.rank_count
        if rank_count == gpu_count or role.args.get_value("config"):
            continue
        factors = ("tp", "pp") if role.args.is_enabled("dp_attention") else ("tp", "pp", "dp")
        layout = " x ".join(f"{name.upper()}{role.args.get_size(name)}" for name in factors)
        effect = "it cannot start" if rank_count > gpu_count else "the other GPUs are idle, but count in the results"
        yield make_warning(
            role.locate_arg("tp"),
            f"each {role.name} worker gets {gpu_count} GPUs, and {layout} uses {rank_count}: {effect}",
            "Make the worker's GPUs and the parallel sizes agree.",
        )


@rule("parallel-sizes")
def check_parallel_sizes(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        for name in role.parallelism.tp_divisors:
            if role.args.get_value("tp") and role.args.get_size("tp") % role.args.get_size(name):
                size = f"{name.removeprefix('attention_').upper()}{role.args.get_size(name)}"
                message = f"{role.name}'s {size} does not divide TP{role.args.get_size('tp')}"
                # A recipe whose ranks do not match its GPUs is an unfinished example: see `gpu-count`.
                yield RuleViolation(
                    role.locate_arg(name),
                    f"{message}, so the engine refuses to start",
                    "Make it a divisor.",
                    is_error=role.parallelism.rank_count == role.gpus_per_worker,
                )


@rule("idle-nodes")
def check_idle_nodes(context: CheckContext) -> RuleResults:
    plan = context.plan
    # These run on a node because it is allocated, and are no reason to allocate it.
    incidental_roles = [EXPORTER_ROLE, "host-setup", "host-teardown"]
    incidental_roles += [] if context.recipe.frontend.placement else ["frontend", "nginx"]
    used_nodes = {node for step in plan.steps if step.role not in incidental_roles for node in step.nodes}
    idle_count = plan.nodes - len({plan.benchmark.node, *used_nodes})
    if idle_count > 0 and context.roles:
        yield make_warning(
            ("roles", context.roles[-1].name, "nodes"),
            f"{idle_count} of the job's {plan.nodes} nodes run no worker, and their GPUs are allocated but unused",
            "Lower the roles' nodes to what their workers fill.",
        )


@rule("duplicate-flag")
def check_duplicate_flags(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        settings_by_flag = {flag: setting for setting, flags in role.engine.flag_aliases.items() for flag in flags}
        seen: dict[str, str] = {}
        for key, value in role.args.values.items():
            earlier = seen.setdefault(settings_by_flag.get(normalize_flag_name(key), normalize_flag_name(key)), key)
            if str(role.args.values[earlier]) != str(value):
                message = f"`{earlier}` and `{key}` are one flag with two values, and only one takes effect"
                yield make_warning(("roles", role.name, "args", key), message, "Keep one.")


@rule("prefill-chunk")
def check_prefill_chunk(context: CheckContext) -> RuleResults:
    for role in context.real_engine_roles:
        chunk, dp = parse_number(role.args.get_value("chunked-prefill-size")), role.parallelism.attention_dp
        if role.name == "decode" or not chunk or dp == 1:
            continue
        if 0 < chunk // dp < min(_MIN_CHUNK_TOKENS, context.recipe.benchmark.isl or _MIN_CHUNK_TOKENS):
            yield make_warning(
                role.locate_arg("chunked-prefill-size"),
                f"SGLang divides `chunked-prefill-size` among the DP ranks: {chunk:.0f} at DP{dp} leaves "
                f"{chunk // dp:.0f} tokens for each, so long prompts prefill slowly and cache hits suffer",
                f"For {chunk:.0f} tokens per rank, set it to {chunk * dp:.0f}.",
            )


@rule("deepep-dispatch")
def check_deepep_dispatch(context: CheckContext) -> RuleResults:
    max_concurrency = max((point.concurrency or 0 for point in context.plan.benchmark.points), default=0)
    for role in context.real_engine_roles:
        backend = str(role.args.get_value("moe-a2a-backend"))
        low_latency = role.name != "prefill" and role.args.get_value("deepep-mode") != "normal"
        if role.engine.name != "sglang" or backend not in _DISPATCHERS or not low_latency:
            continue
        name, variable, default = _DISPATCHERS[backend]
        env_keys = ("environment",) if variable in context.recipe.environment else ("roles", role.name, "env")
        buffer = parse_number(role.env.get(variable, context.env.get(variable, default))) or 0
        if backend == "deepep" and buffer > _DEEPEP_MAX_TOKENS:
            message = f"{variable} is {buffer:.0f}, and DeepEP's dispatch buffer holds {_DEEPEP_MAX_TOKENS} at most"
            yield make_error((*env_keys, variable), message, "Lower it, and the batch of each rank with it.")
            continue
        ranks = role.parallelism.attention_dp
        max_running = (parse_number(role.args.get_value("max-running-requests")) or 0) // ranks
        graph_batch_size = (
            parse_number(role.args.get_value("cuda-graph-max-bs-decode") or role.args.get_value("cuda-graph-max-bs"))
            or 0
        )
        # The largest batch of a CUDA graph or of the traffic. A custom command's concurrency is unknown.
        batch = max(
            graph_batch_size, max_concurrency // (ranks * role.worker_count) if max_concurrency else max_running
        )
        batch = min(batch, max_running or batch)
        draft_tokens = (
            role.args.get_size("speculative-num-draft-tokens") if role.args.get_value("speculative-algorithm") else 1
        )
        tokens = batch * draft_tokens // role.parallelism.attention_tp
        if tokens > buffer > 0:
            limit_text = f" (at most {_DEEPEP_MAX_TOKENS})" if backend == "deepep" else ""
            yield make_warning(
                (*env_keys, variable),
                f"a {role.name} rank may dispatch {tokens:.0f} tokens ({batch:.0f} requests x "
                f"{draft_tokens}), and {name}'s buffer holds {buffer:.0f}: "
                "the worker dies on num_max_dispatch_tokens_per_rank",
                f"Raise {variable}{limit_text}, or lower `max-running-requests`.",
            )
