"""Fetches a trace and AIPerf if needed, warms up the deployment, and execs `aiperf profile`."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

_WARM_UP_REQUESTS = 5
_LENGTH_FLAGS = frozenset(
    f"--{name}"
    for name in (
        "request-count",
        "num-requests",
        "benchmark-duration",
        "conversation-num",
        "num-conversations",
        "num-sessions",
    )
)
# The job's own servers are never behind the site's proxy.
_DIRECT_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _download_trace(source: str, trace: Path) -> None:
    try:
        with urllib.request.urlopen(source, timeout=60) as response:
            data = response.read()
    except OSError as error:
        sys.exit(f"Error: cannot fetch {source}: {error}. Set benchmark.trace_file to a mounted copy.")
    trace.parent.mkdir(parents=True, exist_ok=True)
    trace.write_bytes(data)


def _install_aiperf(package: str, scratch_directory: Path) -> str:
    """Return the path of aiperf. It is installed once per job, apart from the image's packages."""
    directory = scratch_directory / f"aiperf-{hashlib.sha256(package.encode()).hexdigest()[:8]}"
    python, marker = str(directory / "bin/python"), directory / "installed"
    if shutil.which("uv"):
        commands = [["uv", "venv", str(directory)], ["uv", "pip", "install", "--python", python]]
    else:
        commands = [[sys.executable, "-m", "venv", str(directory)], [python, "-m", "pip", "install"]]
    if not marker.exists():
        shutil.rmtree(directory, ignore_errors=True)
        if subprocess.call(commands[0]) or subprocess.call([*commands[1], package, "tiktoken"]):
            sys.exit(f"Error: cannot install {package}. Set benchmark.container_image to an image with aiperf.")
        marker.touch()
    return str(directory / "bin/aiperf")


def _link_tokenizer_into_hub(directory: Path, scratch_directory: Path) -> str:
    """Link `directory` into a private hub cache and return its repository id.

    AIPerf decodes a trace offline, and then treats every tokenizer as a hub repository id.
    """
    cache, revision = scratch_directory / "hub", "0" * 40
    entry = cache / "models--local--tokenizer"
    shutil.rmtree(entry, ignore_errors=True)
    for part in ("refs", "snapshots"):
        (entry / part).mkdir(parents=True)
    (entry / "refs/main").write_text(revision)
    (entry / "snapshots" / revision).symlink_to(directory.absolute())
    os.environ.update(HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE="1")
    return "local/tokenizer"


def _build_length_flags(trace: Path) -> list[str]:
    """Return the flags that replay all of `trace`. Without timestamps, AIPerf sends only about ten requests."""
    sessions = set()
    with trace.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                row = json.loads(line) if line.strip() else {}
                if row.get("timestamp") is not None:
                    return []
            except (ValueError, AttributeError):
                sys.exit(f"Error: {trace}:{line_number} is no JSON object. A trace has one on each line.")
            if row:
                sessions.add(str(row.get("session_id") or f"line {line_number}"))
    return ["--conversation-num", str(len(sessions))]


def _warm_up(url: str, model: str) -> None:
    """Send prompts that are not in the trace, so that none of the trace is cached."""
    for index in range(_WARM_UP_REQUESTS):
        message = {"role": "user", "content": f"{index} Count on." + " one two three four" * 32}
        body = json.dumps({"model": model, "messages": [message], "max_tokens": 16}).encode()
        request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        try:
            _DIRECT_OPENER.open(request).read()
        except OSError as error:
            sys.exit(f"Error: a warm-up request failed: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("url", "model", "source", "package"):
        parser.add_argument(f"--{name}")
    for name in ("trace", "tokenizer", "scratch"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("words", nargs="+", help="for aiperf profile")
    options = parser.parse_args()
    if options.source and not options.trace.exists():
        _download_trace(options.source, options.trace)
    if not options.trace.is_file():
        sys.exit(f"Error: there is no trace at {options.trace}. Mount it, or correct benchmark.trace_file.")
    if _LENGTH_FLAGS.isdisjoint(options.words):
        options.words += _build_length_flags(options.trace)
    installed_program = None if options.package else shutil.which("aiperf")
    program = installed_program or _install_aiperf(options.package or "aiperf", options.scratch)
    _warm_up(options.url, options.model)
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    if "--tokenizer" not in options.words:
        options.words += ["--tokenizer", _link_tokenizer_into_hub(options.tokenizer, options.scratch)]
    os.execv(program, [program, "profile", *options.words])


if __name__ == "__main__":
    main()
