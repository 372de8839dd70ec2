"""The option type for durations."""

import re

import click

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def timespan(value: str) -> float:
    """Parse `value` to seconds. Click derives the metavar TIMESPAN from this function's name."""
    match = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?) ?([smhdw])", value.strip().lower())
    if match is None:
        raise click.BadParameter(f"{value!r} is not a number with a unit, such as 90s, 30m, 12h, 7d or 2w")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
