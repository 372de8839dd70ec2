"""Parses the result of SGLang's `bench_serving`, which has sa-bench's format except for a few keys."""

from orchestrator.results.parsers import sa_bench
from orchestrator.results.parsers.base import CommandOutput, ParsedResult, reject_file, require_results


def parse_results(output: CommandOutput) -> list[ParsedResult]:
    path = output.log_directory / f"sglang-bench_{output.point.name}.jsonl"
    if path not in output.written_files:
        return require_results([], "result file")
    parsed = output.parse_file(path)
    document = parsed.documents[-1] if parsed.documents else {}
    if parsed.error or not isinstance(document.get("output_lens"), list):
        return [reject_file(path, parsed.error or "it has no output_lens")]
    # The plan asks for outputs of exactly OSL.
    return [sa_bench.parse_document(document | {"random_range_ratio": 1}, path, output)]
