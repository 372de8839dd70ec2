"""The state and the replies that release 0.1.0 left, from the archive in tests/released."""

import contextlib
import json
import socket
import sqlite3
import tarfile
from functools import cache
from pathlib import Path

from tests.support.shared import CHECKOUT

ARCHIVE = CHECKOUT / "tests/released/0.1.0.tar.xz"
RECORDED_DIRECTORY = "/srv/site"
RECORDED_HOST = "login-1"


@cache
def _read_manifest_text():
    with tarfile.open(ARCHIVE) as archive:
        return archive.extractfile("manifest.json").read().decode()


def read_manifest(directory=RECORDED_DIRECTORY):
    """Job ids by scenario, tokens, the OpenAPI document, and the `--json` replies by command line."""
    return json.loads(_read_manifest_text().replace(RECORDED_DIRECTORY, str(directory)))


def extract_release(directory, *, rewrite_paths=True, replacements=None):
    """With `rewrite_paths` the files look as if the release had written them here; without it, as if moved."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="fully_trusted")
    if rewrite_paths:
        replacements = (replacements or {}) | {RECORDED_DIRECTORY: str(directory)}
        replacements[f'"{RECORDED_HOST}"'] = f'"{socket.gethostname()}"'
        for path in sorted(Path(directory).rglob("*")):
            _rewrite_file(path, replacements)
    return read_manifest(directory)


def _rewrite_file(path, replacements):
    def rewrite(text):
        for old, new in replacements.items():
            text = text.replace(old, new)
        return text

    if path.is_symlink():
        target = rewrite(str(path.readlink()))
        path.unlink()
        path.symlink_to(target)
    elif path.suffix == ".sqlite":
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.create_function("rewrite", 1, rewrite)
            db.execute("UPDATE jobs SET root = rewrite(root)")
            db.execute("UPDATE records SET record = CAST(rewrite(CAST(record AS TEXT)) AS BLOB)")
    elif path.suffix in (".json", ".jsonl", ".yaml", ".sh"):
        text = path.read_text()
        if rewrite(text) != text:
            path.write_text(rewrite(text))


def find_differences(expected, actual, *, compare_values=True, ignored_keys=(), location="$"):
    """What `actual` has lost or changed of `expected`. Added keys are no difference."""
    options = {"compare_values": compare_values, "ignored_keys": ignored_keys}
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected.keys() - set(ignored_keys):
            if key in actual:
                yield from find_differences(expected[key], actual[key], location=f"{location}.{key}", **options)
            else:
                yield f"{location}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list):
        if compare_values and len(expected) != len(actual):
            yield f"{location} has {len(actual)} items, not {len(expected)}"
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            yield from find_differences(*pair, location=f"{location}[{index}]", **options)
    elif compare_values:
        if expected != actual:
            yield f"{location} is {actual!r}, not {expected!r}"
    elif None not in (expected, actual) and _get_json_type(expected) != _get_json_type(actual):
        yield f"{location} is {actual!r}, whose type differs from that of {expected!r}"


def _get_json_type(value):
    return float if type(value) is int else type(value)
