"""Log rules, loaded from the YAML files of the built-in catalogue and of a site."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
import yaml

from orchestrator.diagnosis.keyword_matcher import KeywordMatcher
from orchestrator.model.cause import CauseFamily, RetryAdvice
from orchestrator.model.errors import SlurmserveError

FailureKind = Literal["cause", "crash", "teardown", "killed", "symptom", "vague"]
"""In order of precedence."""
LogRuleKind = Literal[FailureKind, "harmless", "family", "fatal", "phase", "ready", "serving", "finished", "role"]
"""The manual's page on failures describes each kind."""

_CATALOGUE = Path(__file__).parent / "catalogue"
_MIN_KEYWORD_LENGTH = 3
_PLAIN_WORDS = re.compile(r"[a-z][a-z ]+")
FAILURE_KINDS: tuple[LogRuleKind, ...] = get_args(FailureKind)
_KINDS_REQUIRING_CAUSE = ("cause", "crash", "killed", "vague", "family")


class LogRuleError(SlurmserveError):
    code = "diagnosis_rule"


class LogRule(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    kind: LogRuleKind = "cause"
    match: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    """Case-insensitive patterns, of which one must match. `*` matches any text, and `^` and `$` anchor a pattern."""
    unless: tuple[str, ...] = ()
    phase: str | None = None
    """For a `phase` rule, the phase that begins. For others, the only phase in which they apply."""
    role: str | None = None
    """For a `role` rule, the role of the process that wrote the log."""
    cause: str = ""
    advice: str = ""
    retry: RetryAdvice = "no"
    family: CauseFamily = "configuration"
    shared: Literal["image", "model", "recipe"] | None = None
    blames_node: bool = False
    """The line is evidence against the node that printed it."""
    local: bool = False
    """No other process of the job can cause this error. The family `configuration` implies it."""
    any_level: bool = False
    """The rule also applies to lines at the INFO level."""
    late: bool = False
    """The line is printed after the crashes that its event causes."""

    def __post_init__(self) -> None:
        if self.kind in _KINDS_REQUIRING_CAUSE and not self.cause:
            raise ValueError("`cause` is missing")
        if self.kind in ("phase", "role") and not getattr(self, self.kind):
            raise ValueError(f"`{self.kind}` is missing")
        if any(len(_get_keyword(pattern)) < _MIN_KEYWORD_LENGTH for pattern in self.match + self.unless):
            raise ValueError(f"each pattern needs {_MIN_KEYWORD_LENGTH} fixed characters in a row")


type RuleMatches = dict[LogRuleKind, LogRule]
"""The first rule of each kind that matches a line."""


def get_failure_rule(matches: RuleMatches) -> LogRule | None:
    """Return the rule among `matches` that classifies the line as a failure, if any."""
    return next((matches[kind] for kind in FAILURE_KINDS if kind in matches), None)


@cache
def _split_pattern(pattern: str) -> list[str]:
    return pattern.lower().removeprefix("^").removesuffix("$").split("*")


def _get_keyword(pattern: str) -> bytes:
    return max(_split_pattern(pattern), key=len).encode()


def _matches_pattern(pattern: str, lowered: str, is_family: bool = False) -> bool:
    pieces = _split_pattern(pattern)
    if is_family and _PLAIN_WORDS.fullmatch(pattern):
        # A family's words are common ones, so they do not count inside an identifier, a flag or a path.
        return re.search(rf"(?<![\w/-]){pattern}(?![_=/])", lowered) is not None
    if pattern[0] == "^" and not lowered.startswith(pieces[0]):
        return False
    position = 0
    for piece in pieces:
        position = lowered.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return pattern[-1] != "$" or (lowered.endswith(pieces[-1]) if len(pieces) > 1 else position == len(lowered))


class LogRuleSet:
    """Rules in order of precedence."""

    def __init__(self, rules: Sequence[LogRule]) -> None:
        self.rules = tuple(rules)
        self._patterns: dict[bytes, list[tuple[int, str]]] = {}
        for index, rule in enumerate(rules):
            for pattern in rule.match:
                self._patterns.setdefault(_get_keyword(pattern), []).append((index, pattern))
        self._matcher = KeywordMatcher(list(self._patterns))
        self._find_rules = lru_cache(maxsize=1024)(self._find_matching_rules)

    def get_keywords(self, *kinds: LogRuleKind) -> list[bytes]:
        """Return the keywords of which a line must contain one to match a rule of `kinds`."""
        return [
            word
            for word, patterns in self._patterns.items()
            if any(self.rules[index].kind in kinds for index, _ in patterns)
        ]

    def match_message(self, message: str, phase: str = "") -> RuleMatches:
        """Return the first rule of each kind that matches `message` in `phase`."""
        matches: RuleMatches = {}
        for rule in self._find_rules(message):
            if rule.kind == "phase" or rule.phase in (None, phase):
                matches.setdefault(rule.kind, rule)
        return matches

    def _find_matching_rules(self, message: str) -> list[LogRule]:
        lowered = message.lower().lstrip()
        hits = self._matcher.find_keywords(message.encode())
        rules = (
            self.rules[index]
            for index, pattern in sorted({entry for word, _ in hits for entry in self._patterns[word]})
            if _matches_pattern(pattern, lowered, self.rules[index].kind == "family")
        )
        return [rule for rule in rules if not any(_matches_pattern(pattern, lowered) for pattern in rule.unless)]


def _read_rule_file(path: Path) -> Iterator[LogRule]:
    hint = "A rule file is a YAML list of rules; docs/failures.md lists their keys."
    try:
        loader = yaml.CSafeLoader(path.read_bytes())
        root = loader.get_single_node()
        if root is None:
            return
        if not isinstance(root, yaml.SequenceNode):
            raise LogRuleError("is not a list", where=f"{path}:1", hint=hint)
        for node, entry in zip(root.value, loader.construct_document(root), strict=True):
            if isinstance(entry, dict):
                entry.update({key: [entry[key]] for key in ("match", "unless") if type(entry.get(key)) is str})
            try:
                yield msgspec.convert(entry, LogRule)
            except msgspec.ValidationError as error:
                raise LogRuleError(str(error), where=f"{path}:{node.start_mark.line + 1}", hint=hint) from error
    except (OSError, yaml.YAMLError) as error:
        what = re.sub(r'\s+in "<byte string>",', " at", str(error)).replace("\n", ": ")
        raise LogRuleError(f"cannot be read: {what}", where=str(path), hint=hint) from error


def load_rules(rule_dirs: Sequence[str | Path] = ()) -> LogRuleSet:
    """Load `diagnosis/*.yaml` from each of `rule_dirs`, then the catalogue. The first rule with an id wins.

    Raise LogRuleError for an invalid file.
    """
    files = [path for directory in rule_dirs for path in sorted(Path(directory, "diagnosis").glob("*.y*ml"))]
    # The modification times are in the key, so that a daemon sees a site's edits.
    return _load_rule_set(tuple((path, path.stat().st_mtime_ns) for path in files if path.is_file()))


@cache
def _load_rule_set(site_files: tuple[tuple[Path, int], ...]) -> LogRuleSet:
    rules: dict[str, LogRule] = {}
    for path in [*(path for path, _ in site_files), *sorted(_CATALOGUE.glob("*.yaml"))]:
        for rule in _read_rule_file(path):
            rules.setdefault(rule.id, rule)
    return LogRuleSet(list(rules.values()))
