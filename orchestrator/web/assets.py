"""Locates the browser's files, and computes the hashes by which a content security policy allows inline scripts."""

import base64
import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

WEB_DIRECTORY = Path(__file__).parent
# The system's MIME table may lack these, and browsers refuse scripts with a wrong media type.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript", ".svg": "image/svg+xml"}


class StaticFile(NamedTuple):
    content: bytes
    media_type: str


def read_asset(name: str) -> str:
    return (WEB_DIRECTORY / name).read_text(encoding="utf-8")


@cache
def load_static_files() -> dict[str, StaticFile]:
    """Return the dashboard's files by their path below `/static/`.

    Each path starts with a digest of all files, so a browser may cache a file for ever and never mixes two releases.
    """
    files = {
        str(path.relative_to(WEB_DIRECTORY)): StaticFile(path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in sorted(WEB_DIRECTORY.rglob("*"))
        if path.suffix in _MEDIA_TYPES
    }
    digest = hashlib.blake2b(b"".join(file.content for file in files.values()), digest_size=6).hexdigest()
    return {f"{digest}/{name}": file for name, file in files.items()}


@cache
def render_index_page() -> str:
    """Return index.html, with the digest in the paths of its files."""
    digest = next(iter(load_static_files())).partition("/")[0]
    return read_asset("index.html").replace("static/", f"static/{digest}/")


def format_script_source(script: str) -> str:
    """Return the source expression that allows an inline script with exactly this text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
