"""Converts between a recipe's `args` and command-line arguments."""

import json
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from msgspec import Raw
from msgspec.json import encode

lazy from orchestrator.config.yaml_tree import get_nested

Flags = dict[str, Any]

_LENGTH_UNITS = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}


def normalize_flag_name(key: str) -> str:
    return key.replace("_", "-").lstrip("-")


def normalize_flags(args: Mapping[str, Any]) -> Flags:
    """Return `args` under their command-line names, without the false and null ones."""
    return {name.replace("_", "-"): value for name, value in args.items() if value is not False and value is not None}


def omit_flags(flags: Mapping[str, Any], *names: str) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}


def format_value(value: object) -> str:
    """Return one command-line argument. Maps and lists become JSON."""
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def format_json_port(port: str) -> Raw:
    """Return a value that `format_compact_json` writes unquoted, so that a placeholder becomes a JSON number."""
    return Raw(port.encode())


def format_compact_json(value: object) -> str:
    return encode(value).decode()


def format_flags(flags: Mapping[str, Any], *, spread_lists: bool = True) -> list[str]:
    """Return `--name value` for each flag. True gives a bare flag; false and null are omitted."""
    argv = []
    for name, value in flags.items():
        if value is False or value is None:
            continue
        argv.append(f"--{name}")
        if isinstance(value, list) and spread_lists:
            argv += map(format_value, value)
        elif value is not True:
            argv.append(format_value(value))
    return argv


def parse_flags(argv: Iterable[str]) -> dict[str, str]:
    """Return the argument after each `--name`, or after its `=`. Names are spelled with hyphens."""
    parts = [part for text in argv for part in (text.split("=", 1) if text.startswith("--") else [text])]
    return {flag[2:].replace("_", "-"): value for flag, value in pairwise(parts) if flag.startswith("--")}


def parse_number(value: Any) -> float | None:
    """Return None for a Boolean, for text that is not a number, and for a magnitude of 1e18 or more."""
    try:
        number = None if isinstance(value, bool) else float(value)
    except TypeError, ValueError:
        return None
    return number if number is not None and abs(number) < 1e18 else None


class EngineArgs:
    """A role's `args`, by setting: a key of `EnginePlugin.flag_aliases`, or else a flag's own name."""

    def __init__(self, values: Mapping[str, Any], aliases: Mapping[str, tuple[str, ...]]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        """With the keys as the recipe spells them."""
        self.keys_by_flag = {normalize_flag_name(key): key for key in self.values}
        self._aliases = aliases

    def list_flags(self, setting: str) -> tuple[str, ...]:
        """Return each flag that sets `setting`. A dot leads into a map."""
        return self._aliases.get(setting, (setting,))

    def find_keys(self, setting: str) -> tuple[str, ...]:
        """Return the path of `setting` in `values`, or (). Of two aliases the later one takes effect."""
        paths = [flag.split(".") for flag in self.list_flags(setting)]
        paths = [path for path in paths if path[0] in self.keys_by_flag]
        if not paths:
            return ()
        flag, *nested_keys = max(paths, key=lambda path: list(self.keys_by_flag).index(path[0]))
        return (self.keys_by_flag[flag], *nested_keys)

    def get_value(self, setting: str) -> Any:
        keys = self.find_keys(setting)
        return get_nested(self.values, *keys) if keys else None

    def get_size(self, setting: str) -> int:
        """Return a parallel size, or 1 if it is absent or invalid."""
        return max(int(parse_number(self.get_value(setting)) or 1), 1)

    def is_enabled(self, setting: str) -> bool:
        return str(self.get_value(setting)).lower() == "true"

    @property
    def context_length(self) -> float | None:
        """The maximum tokens of a request. The engines read `8k` as 8,000 and `8K` as 8,192."""
        text = str(self.get_value("context"))
        unit = _LENGTH_UNITS.get(text[-1:])
        length = (parse_number(text[:-1] if unit else text) or 0) * (unit or 1)
        return length if length > 0 else None
