"""Replaces a plan's placeholders once the nodes are known."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, cast

from msgspec import Struct, structs

from orchestrator.model.placeholders import PATTERN, PlaceholderValues

_SCALAR_PLACEHOLDERS = ("public_port", "logs", "model", "scratch", "slurm_job_id", "python")


def bind_placeholders[T](value: T, binding: PlaceholderValues) -> T:
    """Return a copy of a plan, or of any part of one, with every placeholder replaced."""

    def resolve_match(match: re.Match[str]) -> str:
        name, node, offset = match.groups()
        if node is None:
            return str(getattr(binding, name)) if name in _SCALAR_PLACEHOLDERS else match[0]
        if name == "extra_model" and int(node) < len(binding.extra_models):
            return binding.extra_models[int(node)]
        if int(node) < len(binding.hosts):
            if name == "port" and offset is not None:
                return str(binding.first_ports[int(node)] + int(offset))
            if name in ("host", "ip"):
                return (binding.hosts if name == "host" else binding.ips)[int(node)]
        # A recipe's own text may look like a placeholder.
        return match[0]

    return map_strings(value, cache(lambda text: PATTERN.sub(resolve_match, text)), containing="@{")


def map_strings[T](value: T, transform: Callable[[str], str], *, containing: str = "") -> T:
    """Return a copy of `value` with `transform` applied to each string that includes `containing`, except keys."""

    def map_items(items: Iterable[Any]) -> list[Any]:
        # Most of a plan is strings that stay as they are, and a call for each would double the time.
        return [
            (transform(item) if containing in item else item) if type(item) is str else map_value(item)
            for item in items
        ]

    def map_value(item: Any) -> Any:
        if isinstance(item, tuple | list):
            return type(item)(map_items(item))
        if isinstance(item, dict):
            return dict(zip(item, map_items(item.values()), strict=True))
        if isinstance(item, Struct):
            return type(item)(**map_value(structs.asdict(item)))
        return item

    return cast(T, map_items([value])[0])
