"""Checks the recipe against the model's files."""

from collections.abc import Callable, Iterator

from orchestrator.checks.checkpoint import CheckpointInfo
from orchestrator.checks.context import CheckContext, MissingFact
from orchestrator.checks.registry import CheckRule, RuleResults, RuleViolation, make_error, make_warning, rule
from orchestrator.checks.role_settings import RoleSettings
from orchestrator.config.yaml_tree import KeyPath, get_nested
from orchestrator.engines.arguments import parse_number

_MODEL_PATH_KEYS = ("model", "path")
_MAX_TOO_LONG_FRACTION = 0.05


def _for_each_role(check_role: Callable[[RoleSettings, CheckpointInfo], RuleResults]) -> CheckRule:
    """Turn a check of one role against the checkpoint into a rule."""

    def check_roles(context: CheckContext) -> RuleResults:
        for role in context.real_engine_roles:
            if isinstance(context.checkpoint, MissingFact):
                yield context.checkpoint
            else:
                yield from check_role(role, context.checkpoint)

    return check_roles


def _format_valid_sizes(width: int, unit: int, max_size: int) -> str:
    return ", ".join(str(size) for size in range(1, min(max_size, 1024) + 1) if width % (size * unit) == 0) or "none"


@rule("model-files")
def check_model_files(context: CheckContext) -> RuleResults:
    model, checkpoint = context.plan.model, context.checkpoint
    if model is None or not context.real_engine_roles or not context.cluster.preflight:
        return
    if isinstance(checkpoint, MissingFact):
        yield checkpoint
        return
    fix = "Download the model again."
    if checkpoint.config_error:
        yield make_error(_MODEL_PATH_KEYS, f"config.json of {model.source} {checkpoint.config_error}", fix)
    loads_weights = any(
        (role.args.get_value("load-format") or "").lower() != "dummy"
        for role in context.real_engine_roles
        if isinstance(role.args.get_value("load-format") or "", str)
    )
    if (errors := checkpoint.shard_errors) and model.weights and loads_weights:
        more = f", and {len(errors) - 3} more" if len(errors) > 3 else ""
        yield make_error(_MODEL_PATH_KEYS, f"{model.source} cannot be loaded: {'; '.join(errors[:3])}{more}", fix)


@rule("attention-heads")
@_for_each_role
def check_attention_heads(role: RoleSettings, model: CheckpointInfo) -> RuleResults:
    tp, heads = role.parallelism.attention_tp, model.get_size("num_attention_heads", "n_head")
    kv_heads = model.get_size("num_key_value_heads") or heads
    if not heads or not kv_heads:
        return
    sizes = [n for n in range(1, min(heads, 1024) + 1) if not heads % n and not (kv_heads % n and n % kv_heads)]
    if tp not in sizes:
        heads_text = f"{heads} attention heads" if heads % tp else f"{kv_heads} key-value heads"
        yield make_error(
            role.locate_arg("tp"),
            f"the model's {heads_text} are not divisible by {role.name}'s attention TP{tp}, so it cannot load",
            f"Sizes that work: {', '.join(map(str, sizes))}.",
        )


@rule("experts")
@_for_each_role
def check_experts(role: RoleSettings, model: CheckpointInfo) -> RuleResults:
    ep = role.parallelism.expert_groups
    redundant_count = int(parse_number(role.args.get_value("ep-num-redundant-experts")) or 0)
    has_load_balancer = role.args.is_enabled("enable-eplb") or role.args.get_value("moe-config.load_balancer")
    if not model.expert_count or (model.expert_count + redundant_count) % ep == 0 or has_load_balancer:
        return
    experts_text = f"{model.expert_count} experts" + (
        f" and {redundant_count} redundant ones" if redundant_count else ""
    )
    is_error = role.engine.requires_even_experts
    effect = "it cannot load" if is_error else "it may not load"
    yield RuleViolation(
        role.locate_arg("ep" if role.args.get_value("ep") else "tp"),
        f"the model's {experts_text} are not divisible by {role.name}'s EP{ep}, so {effect}",
        f"Sizes that work: {_format_valid_sizes(model.expert_count + redundant_count, 1, 2 * ep)}.",
        is_error=is_error,
    )


def _iterate_sharded_layers(role: RoleSettings, model: CheckpointInfo) -> Iterator[tuple[str, int | None, int]]:
    """Yield each kind of feed-forward layer, with its width and its number of shards."""
    tp, config = role.args.get_size("tp"), model.config
    expert_width = model.get_size("moe_intermediate_size")
    if model.expert_count:
        yield "expert", expert_width or model.get_size("intermediate_size"), role.parallelism.expert_tp
        if role.engine.adapts_moe_layers:
            return
    shared = model.get_size("shared_expert_intermediate_size") or (expert_width or 0) * (
        model.get_size("n_shared_experts") or 0
    )
    if not role.parallelism.replicates_shared_experts:
        yield "shared expert", shared, tp
    no_dense = config.get("first_k_dense_replace") == 0 or config.get("mlp_only_layers") == []
    if not model.expert_count or (expert_width and not no_dense):
        yield "dense", model.get_size("intermediate_size"), role.parallelism.dense_tp
    if expert_width and not model.expert_count:
        yield "expert", expert_width, tp


def _get_quantization_block_size(model: CheckpointInfo) -> object:
    """Read the block size in the format of FP8 checkpoints or of compressed-tensors."""
    config = model.config.get("quantization_config")
    groups = get_nested(config, "config_groups")
    blocks = [get_nested(config, "weight_block_size", 0)]
    if isinstance(groups, dict):
        blocks += [get_nested(group, "weights", "block_structure", 0) for group in groups.values()]
    return next(filter(None, blocks), None)


@rule("quant-blocks")
@_for_each_role
def check_quantization_blocks(role: RoleSettings, model: CheckpointInfo) -> RuleResults:
    block = _get_quantization_block_size(model)
    if type(block) is not int or block < 1:
        return
    for layer, width, shard_count in _iterate_sharded_layers(role, model):
        if width and shard_count > 1 and width % (shard_count * block):
            yield make_error(
                role.locate_arg("tp"),
                f"{role.name}'s TP{shard_count} cuts the {layer} FFN width {width} into slices of "
                f"{width / shard_count:g}, which is not divisible by the weight quantization block of {block}, "
                "so it cannot load",
                f"Sizes that work: {_format_valid_sizes(width, block, shard_count)}. Use data or pipeline "
                "parallelism for the rest.",
            )
            break


def _get_model_context_length(model: CheckpointInfo) -> int | None:
    length = model.get_size("max_position_embeddings", "max_sequence_length", "seq_length", "n_positions")
    scaling = model.config.get("rope_scaling") or model.config.get("rope_parameters")
    factor = parse_number(get_nested(scaling, "factor")) or 1
    original = parse_number(get_nested(scaling, "original_max_position_embeddings"))
    if not length or get_nested(scaling, "rope_type") == "llama3":
        return length
    return max(length, int((original or length) * factor))


def compute_too_long_fraction(limit: float, isl: int, osl: int, ratio: float) -> float:
    """Return the fraction of requests whose input plus output length exceeds `limit`.

    Each length is uniformly distributed between `ratio` times its maximum and its maximum, `isl` or `osl`.
    """
    excess, wide, narrow = isl + osl - limit, max(isl, osl) * (1 - ratio), min(isl, osl) * (1 - ratio)
    if excess <= 0 or excess >= wide + narrow:
        return float(excess > 0)
    if excess < narrow:
        return excess**2 / (2 * wide * narrow)
    if excess <= wide:
        return (excess - narrow / 2) / wide
    return 1 - (wide + narrow - excess) ** 2 / (2 * wide * narrow)


def _may_exceed_model_context(context: CheckContext, role: RoleSettings) -> bool:
    """Whether the role's settings replace the context length in the model's config."""
    if role.engine.accepts_any_context_length:
        return bool(role.args.get_value("context"))
    variable_value = {**context.env, **role.env}.get(role.engine.context_override_variable or "", "")
    return bool(role.args.get_value("overrides")) or variable_value.lower() in ("1", "true")


def _iterate_context_limits(
    context: CheckContext, role: RoleSettings
) -> Iterator[tuple[float, str, KeyPath] | MissingFact]:
    """Yield each limit on a request's length, with its description and the recipe key to change."""
    keys = role.locate_arg("context")
    if role.args.context_length:
        yield role.args.context_length, f"{role.name}'s `{keys[-1]}`", keys
    if role.engine.is_simulated or _may_exceed_model_context(context, role):
        return
    if isinstance(context.checkpoint, MissingFact):
        yield context.checkpoint
    elif model_length := _get_model_context_length(context.checkpoint):
        yield model_length, "the model's context length", ("benchmark", "isl")


@rule("context-length")
def check_context_length(context: CheckContext) -> RuleResults:
    point = max(context.plan.benchmark.points, key=lambda p: (p.isl or 0) + (p.osl or 0), default=None)
    for role in context.roles:
        results = list(_iterate_context_limits(context, role))
        yield from (item for item in results if isinstance(item, MissingFact))
        limits = [item for item in results if not isinstance(item, MissingFact)]
        if len(limits) == 2 and limits[0][0] > limits[1][0]:
            (requested_length, name, keys), (model_length, *_) = limits
            yield make_warning(
                keys,
                f"{name} of {requested_length:.0f} is beyond the model's context length of "
                f"{model_length:.0f}, so the engine may refuse to start",
                f"Set it to {model_length:.0f} or less.",
            )
        if not limits or point is None or not point.isl:
            continue
        limit, source, keys = min(limits, key=lambda item: item[0])
        # Prefill generates one token.
        osl = 0 if role.name == "prefill" else point.osl or 0
        if fraction := compute_too_long_fraction(limit, point.isl, osl, point.load.range_ratio if point.load else 1.0):
            yield RuleViolation(
                keys,
                f"ISL {point.isl}{f' + OSL {osl}' * bool(osl)} is beyond {source} of {limit:.0f}, so about "
                f"{max(fraction, 0.01):.0%} of the requests are refused or truncated",
                f"Allow a context of at least {point.isl + osl}, or shorten the requests.",
                is_error=fraction > _MAX_TOO_LONG_FRACTION,
            )
