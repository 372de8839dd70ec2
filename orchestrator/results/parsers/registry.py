"""Maps each `BenchmarkPoint.reader` to its parser. Stored plans contain these names, so they must not change."""

from collections.abc import Callable

from orchestrator.results.parsers import accuracy, aiperf, custom, lm_eval, sa_bench, sglang_bench
from orchestrator.results.parsers.base import CommandOutput, ParsedResult

RESULT_PARSERS: dict[str, Callable[[CommandOutput], list[ParsedResult]]] = {
    "accuracy": accuracy.parse_results,
    "aiperf": aiperf.parse_results,
    "custom": custom.parse_results,
    "lm-eval": lm_eval.parse_results,
    "sa-bench": sa_bench.parse_results,
    "score": custom.parse_results,
    "sglang-bench": sglang_bench.parse_results,
}
