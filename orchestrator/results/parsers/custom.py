"""Parses the results in any known format that a custom command wrote. There may be none."""

from orchestrator.model.records import replace
from orchestrator.results.parsers import accuracy, aiperf, lm_eval, sa_bench
from orchestrator.results.parsers.base import CommandOutput, ParsedResult, exclude_warm_ups


def parse_results(output: CommandOutput) -> list[ParsedResult]:
    results = [*aiperf.find_results(output), *lm_eval.find_results(output), *accuracy.find_results(output)]
    claimed_files = {file for result in results for file in result.files}
    results += [result for result in sa_bench.find_results(output) if result.files[0] not in claimed_files]
    return _merge_copies(exclude_warm_ups(output, results))


def _merge_copies(results: list[ParsedResult]) -> list[ParsedResult]:
    """A script may copy its result to a second name. Equal timings show that it is one measurement."""
    merged: dict[object, ParsedResult] = {}
    for index, result in enumerate(results):
        identity = (result.model, result.isl, result.osl, result.concurrency, result.validation)
        key = (identity, tuple(result.metrics.items())) if "duration" in result.metrics else index
        first = merged.setdefault(key, result)
        if first is not result:
            merged[key] = replace(first, files=tuple(dict.fromkeys(first.files + result.files)))
    return list(merged.values())
