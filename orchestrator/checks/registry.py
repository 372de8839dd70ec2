"""The registry of check rules. A rule is a function from a `CheckContext` to its results."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct

from orchestrator.checks.context import CheckContext, MissingFact
from orchestrator.config.yaml_tree import KeyPath


class RuleViolation(Struct, frozen=True):
    keys: KeyPath
    """The schema 2 key to whose line the finding points."""
    message: str
    fix: str
    is_error: bool
    """An error is for a setting that cannot work, or that would give a wrong result."""
    is_note: bool = False


make_error = partial(RuleViolation, is_error=True)
make_warning = partial(RuleViolation, is_error=False)
make_note = partial(RuleViolation, is_error=False, is_note=True)

RuleResults = Iterator[RuleViolation | MissingFact]
"""A rule that applies but lacks a fact yields it, and is reported as not checked instead of as passed."""
CheckRule = Callable[[CheckContext], RuleResults]

RULES: dict[str, CheckRule] = {}


def rule(name: str) -> Callable[[CheckRule], CheckRule]:
    def register_rule(function: CheckRule) -> CheckRule:
        RULES[name] = function
        return function

    return register_rule
