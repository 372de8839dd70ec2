"""Points that the built-in load generator runs: `sa-bench`, `agentic` and `router`."""

from pathlib import PurePath

from orchestrator.frontends.registry import find_frontend
from orchestrator.model import placeholders
from orchestrator.model.load import AgenticSpec, LoadSpec, SlowDownSpec
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.records import replace
from orchestrator.planner.benchmarks.client import (
    WorkloadContext,
    format_result_path,
    list_concurrencies,
    reject_search,
)

# A session has many requests, so a point needs fewer sessions than it would need requests.
_SESSION_MULTIPLIERS = {"num_prompts_mult": 2, "num_warmup_mult": 0}
_ROUTER_ISL, _ROUTER_OSL, _ROUTER_CONCURRENCY, _ROUTER_PREFIX_COUNT = 14000, 200, 20, 20


def build_sa_bench_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    """Random prompts of fixed lengths, or a data set, at each concurrency."""
    settings = context.settings
    unit_load = replace(
        _build_unit_load(context, settings.num_prompts_mult, settings.num_warmup_mult),
        endpoint=settings.endpoint,
        chat_template=settings.use_chat_template,
        slow_down=_build_slow_down(context),
    )
    if settings.dataset_name == "random":
        return _scale_to_concurrencies(context, unit_load, f"sa-bench_isl_{settings.isl}_osl_{settings.osl}")
    unit_load = replace(unit_load, workload="dataset", dataset_path=settings.dataset_path)
    return _scale_to_concurrencies(context, unit_load, f"sa-bench_custom_{PurePath(settings.dataset_path or '').stem}")


def build_agentic_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    """Multi-turn sessions with shared prefixes and think time, generated or replayed from a trace."""
    settings, trace_file = context.settings, context.settings.trace_file
    session_count, warmup_count = (
        getattr(settings, key) if key in settings.given else default for key, default in _SESSION_MULTIPLIERS.items()
    )
    unit_load = replace(
        _build_unit_load(context, session_count, warmup_count),
        workload="agentic",
        endpoint="chat",
        dataset_path=trace_file,
        agentic=AgenticSpec(
            turns=settings.turns,
            prefix_tokens=settings.prefix_tokens,
            prefixes=settings.prefixes,
            turn_tokens=settings.turn_tokens,
            think_time_s=settings.think_time_s,
        ),
    )
    label = f"trace_{PurePath(trace_file).stem}" if trace_file else f"isl_{settings.isl}_osl_{settings.osl}"
    return _scale_to_concurrencies(context, unit_load, f"agentic_{label}")


def build_prefix_ratio_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    """A sweep over the share of each prompt that is a common prefix."""
    reject_search(context)
    ratios = dict.fromkeys(context.settings.prefix_ratios)
    return [_build_prefix_ratio_point(context, index, ratio) for index, ratio in enumerate(ratios)]


def _build_prefix_ratio_point(context: WorkloadContext, index: int, ratio: float) -> BenchmarkPoint:
    settings = context.settings
    isl, osl = settings.isl or _ROUTER_ISL, settings.osl or _ROUTER_OSL
    concurrency = settings.concurrency or _ROUTER_CONCURRENCY
    prefix_tokens = min(round(isl * ratio), isl - 1)
    prefix_count = settings.prefixes if "prefixes" in settings.given else _ROUTER_PREFIX_COUNT
    load = replace(
        _build_unit_load(context, settings.num_requests, 0),
        workload="agentic",
        endpoint="chat",
        concurrency=concurrency,
        isl=isl - prefix_tokens,
        osl=osl,
        range_ratio=1.0,
        agentic=AgenticSpec(turns=1, prefix_tokens=prefix_tokens, prefixes=prefix_count),
        # Each ratio starts with prefixes that no cache holds. Repeats use the seeds in between.
        seed=(settings.seed + index * context.inputs.policy.repeats) % 2**32,
    )
    name = f"prefix-{ratio:g}"
    result_file = format_result_path(context, f"router-bench/{name}", concurrency)
    return BenchmarkPoint(name=name, isl=isl, osl=osl, concurrency=concurrency, load=load, result_file=result_file)


def _build_unit_load(context: WorkloadContext, request_count: int, warmup_count: int) -> LoadSpec:
    """Return the settings that every workload has, at a concurrency of 1."""
    settings = context.settings
    return LoadSpec(
        concurrency=1,
        requests=request_count,
        warmup_requests=warmup_count,
        isl=settings.isl or 0,
        osl=settings.osl or 0,
        rate=None if settings.req_rate == "inf" else float(settings.req_rate),
        range_ratio=settings.random_range_ratio,
        tokenizer=placeholders.MODEL,
        custom_tokenizer=settings.custom_tokenizer,
        reuse_connections=settings.reuse_http_connections,
        seed=settings.seed,
    )


def _scale_to_concurrencies(context: WorkloadContext, unit_load: LoadSpec, directory: str) -> list[BenchmarkPoint]:
    # A file gives each request its own lengths, so the recipe's would mislabel the point.
    isl, osl = (None, None) if unit_load.dataset_path else (context.settings.isl, context.settings.osl)
    return [
        BenchmarkPoint(
            name=name,
            isl=isl,
            osl=osl,
            concurrency=concurrency,
            load=replace(
                unit_load,
                isl=isl or 0,
                osl=osl or 0,
                concurrency=concurrency,
                requests=concurrency * unit_load.requests,
                warmup_requests=concurrency * unit_load.warmup_requests,
            ),
            result_file=format_result_path(context, directory, concurrency),
        )
        for name, concurrency in list_concurrencies(context)
    ]


def _build_slow_down(context: WorkloadContext) -> SlowDownSpec | None:
    sleep_s, wait_s = context.settings.slow_down_sleep_time or 0, context.settings.slow_down_wait_time or 0
    urls = tuple(endpoint.url for endpoint in context.deployment.list_endpoints("decode"))
    frontend = find_frontend(context.inputs.recipe)
    if sleep_s > 0 and wait_s > 0 and urls and frontend and frontend.supports_slow_down:
        return SlowDownSpec(urls=urls, sleep_s=sleep_s, wait_s=wait_s)
    if sleep_s or wait_s:
        context.builder.add_warning(
            "slow_down has no effect: it needs both of its times, and decode workers behind the SGLang router",
            ("benchmark", "slow_down_sleep_time" if sleep_s else "slow_down_wait_time"),
        )
    return None
