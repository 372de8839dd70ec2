"""Versions that need not follow PEP 440, such as image tags and Slurm's `24.05.3`."""

import re

lazy from packaging.version import Version

_RELEASE = re.compile(r"v?(\d{1,9}(?:\.\d{1,9})*)", re.ASCII)


def parse_release(text: str) -> Version | None:
    """Return the release number at the start of `text`, or None if there is none.

    Any suffix is ignored, so `1.2.0rc5` and `v1.2-cu130` both equal `Version("1.2")`.
    """
    match = _RELEASE.match(text)
    return Version(match[1]) if match else None
