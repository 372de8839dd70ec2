"""SGLang's own client, at each concurrency."""

from orchestrator.engines.arguments import format_flags
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.planner.benchmarks.client import WorkloadContext, build_client_step, list_concurrencies, reject_search

_MIN_PROMPT_COUNT = 128


def _build_point(context: WorkloadContext, index: int, name: str, concurrency: int) -> BenchmarkPoint:
    settings, execution = context.settings, context.resolve_execution()
    is_scaled = "num_prompts_mult" in settings.given
    flags = {
        "backend": "sglang-oai",
        "base-url": context.deployment.public_url,
        "model": execution.model_directory,
        "served-model-name": context.deployment.model_name,
        "dataset-name": "random",
        "dataset-path": settings.dataset_path,
        "max-concurrency": concurrency,
        # With fewer prompts than slots, the point would not run at the concurrency that it is named for.
        "num-prompts": concurrency * settings.num_prompts_mult if is_scaled else max(_MIN_PROMPT_COUNT, concurrency),
        "random-input-len": settings.isl,
        "random-output-len": settings.osl,
        "random-range-ratio": 1,
        "request-rate": settings.req_rate,
        "warmup-requests": 0,
        # With one seed, every later point would find its prompts in the prefix cache.
        "seed": settings.seed + index + 1,
        "output-file": f"{execution.log_directory}/sglang-bench_{name}.jsonl",
        "output-details": True,
        "disable-tqdm": True,
    }
    return BenchmarkPoint(
        name=name,
        isl=settings.isl,
        osl=settings.osl,
        concurrency=concurrency,
        step=build_client_step(context, ("python3", "-m", "sglang.bench_serving", *format_flags(flags))),
        reader="sglang-bench",
    )


def build_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    reject_search(context)
    return [
        _build_point(context, index, name, concurrency)
        for index, (name, concurrency) in enumerate(list_concurrencies(context))
    ]
