"""Errors and warnings about a recipe or a cluster file."""

from collections.abc import Iterable, Sequence
lazy from difflib import get_close_matches

from msgspec import Struct

from orchestrator.config.yaml_tree import KeyPath, YamlMap, find_location
from orchestrator.model.errors import SlurmserveError

_MAX_SHOWN_PROBLEMS = 50


class ConfigProblem(Struct, frozen=True):
    rule: str
    message: str
    fix: str = ""
    line: int | None = None
    fatal: bool = True
    is_note: bool = False

    def describe(self, path: str) -> str:
        return f"{format_location(path, self.line)}: {self.message}" + (f". {self.fix}" if self.fix else "")


class ConfigError(SlurmserveError):
    """All errors of one file."""

    code = "config"

    def __init__(self, path: str, problems: Iterable[ConfigProblem]) -> None:
        self.problems = sort_problems(problems)
        first, count = self.problems[0], len(self.problems)
        if count == 1:
            super().__init__(first.message, where=format_location(path, first.line), hint=first.fix)
            return
        lines = [problem.describe(path) for problem in self.problems[:_MAX_SHOWN_PROBLEMS]]
        if count > _MAX_SHOWN_PROBLEMS:
            lines.append(f"and {count - _MAX_SHOWN_PROBLEMS} more")
        super().__init__("\n  ".join([f"{count} errors", *lines]), where=path)


def sort_problems(problems: Iterable[ConfigProblem]) -> tuple[ConfigProblem, ...]:
    """Return the distinct problems in line order."""
    return tuple(sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0))


def format_location(path: str, line: int | None) -> str:
    return f"{path}:{line}" if line else path


def make_problem(
    tree: YamlMap, keys: KeyPath, rule: str, message: str, fix: str = "", *, fatal: bool = True
) -> ConfigProblem:
    """Return a problem at the line of `keys`, or of their deepest ancestor in `tree`."""
    location, _ = find_location(tree, keys)
    return ConfigProblem(rule, message, fix, location.line if location else None, fatal)


def find_closest_match(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the candidate most similar to `name`, ignoring case and treating `-` as `_`."""
    by_normalized_name = {normalize_name(candidate): candidate for candidate in candidates}
    matches = get_close_matches(normalize_name(name)[:100], by_normalized_name, n=1, cutoff=cutoff)
    return by_normalized_name[matches[0]] if matches else None


def suggest_choice(name: str, choices: Sequence[str]) -> str:
    """Return a hint for a `name` that is not in `choices`: the closest match, or else the whole list."""
    match = find_closest_match(name, choices)
    return f"Did you mean `{match}`?" if match else f"Choose from: {', '.join(choices)}."


def normalize_name(name: str) -> str:
    return name.lower().replace("-", "_")
