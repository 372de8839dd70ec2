"""The supported benchmark types."""

from collections.abc import Callable

from msgspec import Struct

from orchestrator.model.plan import BenchmarkPoint
from orchestrator.planner.benchmarks import accuracy, custom, load, post_eval, replay, sglang_bench
from orchestrator.planner.benchmarks.client import WorkloadContext


class BenchmarkType(Struct, frozen=True):
    build_points: Callable[[WorkloadContext], list[BenchmarkPoint]]
    is_evaluation: bool = False
    """It scores answers, so its deployment has no synthetic acceptance."""


BENCHMARK_TYPES = {
    # The deployment serves until the job is cancelled.
    "manual": BenchmarkType(lambda context: []),
    "custom": BenchmarkType(custom.build_points),
    "sa-bench": BenchmarkType(load.build_sa_bench_points),
    "agentic": BenchmarkType(load.build_agentic_points),
    "router": BenchmarkType(load.build_prefix_ratio_points),
    "sglang-bench": BenchmarkType(sglang_bench.build_points),
    "trace-replay": BenchmarkType(replay.build_trace_points),
    "mooncake-router": BenchmarkType(replay.build_mooncake_points),
    "gsm8k": BenchmarkType(accuracy.build_gsm8k_points, is_evaluation=True),
    "mmlu": BenchmarkType(accuracy.build_mmlu_points, is_evaluation=True),
    "gpqa": BenchmarkType(accuracy.build_gpqa_points, is_evaluation=True),
    "longbenchv2": BenchmarkType(accuracy.build_longbench_points, is_evaluation=True),
    "lm-eval": BenchmarkType(
        lambda context: [post_eval.build_evaluation_point(context, is_required=True)], is_evaluation=True
    ),
}
