"""Points in which AIPerf replays a trace: `trace-replay` and `mooncake-router`."""

from orchestrator.engines.arguments import Flags, format_flags, normalize_flags
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.planner.benchmarks.client import (
    WorkloadContext,
    build_client_step,
    build_script_command,
    list_concurrencies,
    list_metrics_urls,
    reject_search,
)

_CLIENT = "replay_trace"
_MOONCAKE_RELEASE_URL = "https://raw.githubusercontent.com/kvcache-ai/Mooncake/main/FAST25-release"


def build_trace_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    """The user's trace, at each concurrency."""
    reject_search(context)
    return [
        _build_replay_point(
            context,
            name,
            trace_file=context.settings.trace_file or "",
            point_flags={"concurrency": concurrency, "extra-inputs": "ignore_eos:true"},
            concurrency=concurrency,
            # AIPerf derives the text of each hash id from the seed, so no point finds another's prompts cached.
            seed_offset=index,
        )
        for index, (name, concurrency) in enumerate(list_concurrencies(context))
    ]


def build_mooncake_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    """One of Mooncake's public traces, at its recorded times."""
    reject_search(context)
    name, trace_file = context.settings.mooncake_workload, context.settings.trace_file
    file_name = f"{name}_trace.jsonl"
    source_url = f"{_MOONCAKE_RELEASE_URL}/{'arxiv-trace' if name == 'mooncake' else 'traces'}/{file_name}"
    return [
        _build_replay_point(
            context,
            name,
            trace_file=trace_file or f"{context.resolve_execution().log_directory}/traces/{file_name}",
            point_flags={"fixed-schedule": True},
            source_url=None if trace_file else source_url,
        )
    ]


def _build_replay_point(
    context: WorkloadContext,
    name: str,
    *,
    trace_file: str,
    point_flags: Flags,
    concurrency: int | None = None,
    source_url: str | None = None,
    seed_offset: int = 0,
) -> BenchmarkPoint:
    """A missing `trace_file` is downloaded from `source_url`. `seed_offset` is added to AIPerf's seed."""
    settings, deployment, execution = context.settings, context.deployment, context.resolve_execution()
    user_flags = normalize_flags(settings.aiperf_args)
    label = f"trace_{name}" if concurrency else name
    default_flags: Flags = {
        "model": deployment.model_name,
        "tokenizer-trust-remote-code": True,
        "url": deployment.public_url,
        "streaming": True,
        "input-file": trace_file,
        "custom-dataset-type": "mooncake_trace",
        "random-seed": 42,
        "ui": "simple",
        "artifact-dir": f"{execution.log_directory}/artifacts/{deployment.model_name.rpartition('/')[2]}_{label}",
        "goodput": (
            f"time_to_first_token:{settings.ttft_threshold_ms} inter_token_latency:{settings.itl_threshold_ms}"
        ),
        "server-metrics": None if "no-server-metrics" in user_flags else list_metrics_urls(context) or None,
        # AIPerf would read whichever exporter listens on the client's node.
        "no-gpu-telemetry": "gpu-telemetry" not in user_flags,
    }
    script_flags = {
        "url": deployment.public_url,
        "model": deployment.model_name,
        "trace": trace_file,
        "tokenizer": execution.model_directory,
        "source": source_url,
        "package": settings.aiperf_package,
        "scratch": execution.scratch_directory,
    }
    flags = default_flags | point_flags | user_flags
    if str(flags["random-seed"]).isdecimal():
        flags["random-seed"] = int(flags["random-seed"]) + seed_offset
    argv = [*build_script_command(context, _CLIENT, script_flags), "--", *format_flags(flags)]
    step = build_client_step(context, argv, env={"AIPERF_HTTP_SO_RCVTIMEO": "120", "PYTHONUNBUFFERED": "1"})
    return BenchmarkPoint(name=name, concurrency=concurrency, step=step, reader="aiperf", client=_CLIENT)
