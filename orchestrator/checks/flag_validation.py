"""Validates a command line against a dump of the argparse parsers that will parse it."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from orchestrator.checks.config_validation import ConfigModelInspection
from orchestrator.config.problems import find_closest_match, normalize_name, suggest_choice
from orchestrator.frontends.registry import list_inspection_specs
from orchestrator.model import placeholders
from orchestrator.model.secret_names import is_secret_name
lazy from orchestrator.model.secrets import MASK


class FlagDefinition(Struct):
    names: list[str]
    nargs: int | str | None
    kind: str
    choices: list[str]
    folds: bool
    """A choice is compared without regard to case, and with `-` equal to `_`."""
    refusal: str
    """The parser's error message, if the flag has been removed."""


class ParserDefinition(Struct):
    abbreviations: bool
    flexible: bool
    """The parser is vLLM's FlexibleArgumentParser, which accepts `--flag.key` and underscores."""
    flags: list[FlagDefinition]


class ProgramInspection(Struct):
    parsers: list[ParserDefinition] = []
    """Each parser consumes the flags that it knows and passes the rest to the next."""
    error: str = ""
    missing: str = ""
    """The name of the module that could not be imported, if that caused `error`."""


class PackageInspection(Struct):
    """The output of in_image/inspect_script.py."""

    versions: dict[str, str]
    programs: dict[str, ProgramInspection]
    config_models: dict[str, ConfigModelInspection] = {}
    """By package."""


class FlagError(Struct, frozen=True):
    flag: str
    is_unknown_flag: bool
    message: str
    fix: str


# What argparse treats as a value. Negative numbers and text with spaces may start with a dash.
_VALUE_PATTERN = re.compile(r"(?!-).*|-|-\d*\.?\d+|.* .*", re.DOTALL)
_KIND_DESCRIPTIONS = {"int": "a whole number", "float": "a number", "number": "a number"}


def parse_program(argv: Sequence[str]) -> tuple[str, Sequence[str]] | None:
    """Return the program's name in `PackageInspection.programs` and its arguments, or None if it has no dump."""
    subcommands = {program.name: program.subcommand for spec in list_inspection_specs() for program in spec.programs}
    for index, argument in enumerate(argv[:-1]):
        is_python = argv[0] == "torchrun" or argv[index - 1].rpartition("/")[2].startswith("python")
        if argument == "-m" and index and is_python:
            return argv[index + 1], argv[index + 2 + len(subcommands.get(argv[index + 1], ())) :]
        if (name := f"{argument.rpartition('/')[2]} {argv[index + 1]}") in subcommands:
            return name, argv[index + 2 :]
        if (name := argument.rpartition("/")[2]) in subcommands and argv[index + 1].startswith("--"):
            return name, argv[index + 1 :]
    return None


def validate_flags(program: ProgramInspection, arguments: Sequence[str]) -> Iterator[FlagError]:
    tables = [(p, {name: flag for flag in p.flags for name in flag.names}) for p in program.parsers]
    for name, values in _group_flag_values(arguments):
        for parser, flags in tables:
            key, is_dotted = name, False
            if parser.flexible:
                key, dot, _ = name.partition(".")
                key, is_dotted = key.replace("_", "-"), bool(dot)
            matches = [key] if key in flags else _expand_abbreviation(key, flags) if parser.abbreviations else []
            if len({id(flags[match]) for match in matches}) > 1:
                fix = f"Write it out: {', '.join(matches[:4])}{', ...' * (len(matches) > 4)}."
                yield FlagError(name, True, f"finds `{name}` ambiguous", fix)
            elif matches and not is_dotted:
                yield from _validate_values(name, flags[matches[0]], values)
            if matches:
                break
        else:
            match = find_closest_match(name, (flag_name for _, flags in tables for flag_name in flags), cutoff=0.7)
            fix = f"Did you mean `{match}`?" if match else "Remove it, or use an image that has it."
            yield FlagError(name, True, f"has no flag `{name}`", fix)


def _expand_abbreviation(name: str, flags: dict[str, FlagDefinition]) -> list[str]:
    return [flag_name for flag_name in flags if flag_name.startswith(name)] if name.startswith("--") else []


def _group_flag_values(arguments: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each long flag with the values that follow it."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if _VALUE_PATTERN.fullmatch(name):
            groups[-1][1].append(argument)
        else:
            groups.append((name, [value] if equals else []))
    return (group for group in groups if group[0].startswith("--"))


def _validate_values(name: str, flag: FlagDefinition, values: list[str]) -> Iterator[FlagError]:
    if flag.refusal:
        yield FlagError(name, True, f"no longer takes `{name}`", flag.refusal)
        return
    counts: dict[int | str | None, tuple[int, int]] = {
        None: (1, 1),
        "?": (0, 1),
        "+": (1, len(values)),
        **({flag.nargs: (flag.nargs, flag.nargs)} if isinstance(flag.nargs, int) else {}),
    }
    min_count, max_count = counts.get(flag.nargs, (0, len(values)))
    if len(values) < min_count:
        yield FlagError(name, False, f"needs a value for `{name}`", "Give one in place of `true`.")
    elif max_count == 0 and values:
        yield FlagError(name, False, f"takes no value for `{name}`", "Write `true` or `false`, without quotes.")
    elif len(values) > max_count:
        yield FlagError(name, False, f"takes {max_count} value for `{name}`, not {len(values)}", "Give no list.")
    else:
        for value in (value for value in values if not placeholders.PATTERN.search(value)):
            displayed_value = MASK if is_secret_name(name) else value[:60]
            if not _is_kind(value, flag.kind):
                message = f"needs {_KIND_DESCRIPTIONS[flag.kind]} for `{name}`, not `{displayed_value}`"
                yield FlagError(name, False, message, "Correct the value.")
            elif flag.choices and not _is_choice(value, flag):
                yield FlagError(
                    name, False, f"has no choice `{displayed_value}` for `{name}`", suggest_choice(value, flag.choices)
                )


def _is_choice(value: str, flag: FlagDefinition) -> bool:
    if flag.folds:
        return normalize_name(value) in map(normalize_name, flag.choices)
    return (str(int(value)) if flag.kind == "int" else value) in flag.choices


def _is_kind(value: str, kind: str) -> bool:
    if kind == "number":
        # These also take 8k, 1M, auto and the like.
        return re.search(r"\d|^(auto|none|)$", value, re.IGNORECASE) is not None
    try:
        {"int": int, "float": float}.get(kind, str)(value)
    except ValueError:
        return False
    return True
