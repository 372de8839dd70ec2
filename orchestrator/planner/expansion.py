"""Expands placeholders, variables and relative paths in a recipe's values."""

import os
import re
from collections.abc import Mapping

_PLACEHOLDER = re.compile(r"(?<![$@])\{(\w+)\}")
_FORMAT = re.compile(r"(?:[^{}]|\{\{|\}\}|\{\w+\})*")
_FORMAT_PART = re.compile(r"(\{)\{|(\})\}|[$@]?\{\w+\}")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


def fill_placeholders(text: str, values: Mapping[str, str]) -> str:
    """Replace the `{name}`s that `values` has. JSON's braces and a shell's `${name}` stay."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def fill_format_string(text: str, values: Mapping[str, str]) -> str:
    """As `fill_placeholders`, and also unescape doubled braces if `text` is a valid format string.

    srt-slurm formats a worker's variables, so its recipes write JSON as `{{"a": 1}}`.
    """
    if not _FORMAT.fullmatch(text):
        return fill_placeholders(text, values)
    return _FORMAT_PART.sub(lambda match: match[1] or match[2] or fill_placeholders(match[0], values), text)


def expand_variables(text: str, env: Mapping[str, str]) -> str:
    """Expand `$VAR` and a leading `~` from the submitter's variables. An unset one stays as written."""
    text = _VARIABLE.sub(lambda match: env.get(match[1] or match[2], match[0]), text)
    if text.partition("/")[0] == "~":
        return env.get("HOME", "~") + text[1:]
    return text


def resolve_path(path: str, cwd: str) -> str:
    """Resolve `path` against `cwd`, unless it starts with a placeholder or an unset variable."""
    return path if path.startswith(("@{", "$")) else os.path.normpath(os.path.join(cwd, path))
