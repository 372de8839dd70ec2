import json
import shutil
import subprocess
import sys

import pytest

from orchestrator.host.paths import get_home_directory
from tests.support.timed_server import load_token_counter, run_timed_server


@pytest.fixture(autouse=True)
def _private_prompt_history():
    """The kernel may give a test's server the port of an earlier test's."""
    shutil.rmtree(get_home_directory() / "sent-prompts", ignore_errors=True)


@pytest.fixture(scope="session")
def count_tokens(tokenizer_dir):
    return load_token_counter(tokenizer_dir)


@pytest.fixture
def server():
    """It reports cached tokens. Otherwise a slow trial on a busy host would cause extra probe requests."""
    with run_timed_server(cache="disabled") as server:
        yield server


@pytest.fixture
def bench_argv(tokenizer_dir):
    def build_argv(url, *options):
        # The server sends a reply at once, and on a busy host a longer one would count as held back.
        shape = ("--isl", 256, "--osl", 4, *([] if "--concurrency" in options else ["--concurrency", 4]))
        command = ("-m", "orchestrator", "bench", url, "--model", "m", "--tokenizer", tokenizer_dir, "--json")
        return [sys.executable, *map(str, (*command, *shape, *options))]

    return build_argv


@pytest.fixture
def bench(bench_argv):
    """Runs `slurmserve bench --json`, checks its exit status, and returns its points or else its stderr."""

    def run_bench(url, *options, status=0):
        process = subprocess.run(bench_argv(url, *options), capture_output=True, text=True)
        assert (process.returncode, "Traceback" in process.stderr) == (status, False), process.stdout + process.stderr
        return [json.loads(line) for line in process.stdout.splitlines()] or process.stderr

    return run_bench
