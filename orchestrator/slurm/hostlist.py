"""Slurm's compact lists of node names, such as `gb[01-03,07],login`."""

import itertools
import re

_NAME = re.compile(r"(?:[^,\s\[]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")


def expand_hostlist(text: str) -> list[str]:
    """Return all node names of the host list `text`, in Slurm's order."""
    names: list[str] = []
    for pattern in _NAME.findall(text):
        parts = _BRACKETS.split(pattern)
        choices = [_expand_ranges(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names.extend(map("".join, itertools.product(*choices)))
    return names


def _expand_ranges(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers.extend(str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))
    return numbers
