"""Names the points of a command that wrote several results."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from orchestrator.results.parsers.base import ParsedResult

_MAX_SUFFIX_LENGTH = 120


def name_results(planned_name: str, results: Sequence[ParsedResult], log_directory: Path) -> list[str]:
    """Return a distinct name for each reading that is safe as a file name, such as `custom-c64`.

    A command's only result keeps `planned_name`.
    """
    if len(results) == 1:
        return [planned_name]
    has_mixed_lengths = len({(each.isl, each.osl) for each in results if not each.evaluation}) > 1
    by_load = [_describe_load(result, has_mixed_lengths) for result in results]
    names: list[str] = []
    occurrences: Counter[str] = Counter()
    for result, suffix in zip(results, by_load, strict=True):
        if not suffix or by_load.count(suffix) > 1:
            suffix = str(result.files[0].relative_to(log_directory).with_suffix(""))
        suffix = re.sub(r"[^\w.-]+", "_", suffix, flags=re.ASCII)[-_MAX_SUFFIX_LENGTH:]
        occurrences[suffix] += 1
        names.append(f"{planned_name}-{suffix}" + f"~{occurrences[suffix]}" * (occurrences[suffix] > 1))
    return names


def _describe_load(result: ParsedResult, with_lengths: bool) -> str:
    rate = result.metrics.get("request_rate")
    parts = (
        with_lengths and result.isl and f"isl{result.isl}",
        with_lengths and result.osl and f"osl{result.osl}",
        result.concurrency and f"c{result.concurrency}",
        rate and f"rate{rate:g}",
    )
    return result.evaluation or "-".join(part for part in parts if isinstance(part, str))
