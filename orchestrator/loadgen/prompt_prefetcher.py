"""Caches the prompts of later jobs, in a subprocess that can be killed at any time."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path

import msgspec

from orchestrator.loadgen.prompt_cache import PromptCache, build_pass_spec, list_warm_up_flags
from orchestrator.model.codec import encode_json
from orchestrator.model.load import LoadSpec


class PromptPrefetcher:
    """Owns its process until `stop`. It ignores errors in a load, which that load's own job reports."""

    def __init__(self, cache_directory: Path) -> None:
        self._cache_directory = cache_directory
        self._writer_id = os.urandom(6).hex()
        self._process: asyncio.subprocess.Process | None = None

    async def add_load(self, load: LoadSpec) -> None:
        if self._process is None:
            argv = (sys.executable, "-I", "-m", __name__, str(self._cache_directory), self._writer_id)
            pipe, devnull = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
            self._process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=devnull, stderr=devnull)
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(encode_json(load))

    def stop(self) -> None:
        """Kill the process without waiting for it, because a process blocked on a hung mount may never exit."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with contextlib.suppress(OSError):
                for path in self._cache_directory.glob(f"{self._writer_id}*.part"):
                    path.unlink()


def _generate_prompts(cache_directory: str, writer_id: str) -> None:
    # Give the engines that are loading on this node priority for CPU and memory.
    os.nice(19)
    Path("/proc/self/oom_score_adj").write_text("1000")
    prompt_cache = PromptCache(Path(cache_directory), Path(cache_directory), writer_id)
    for line in sys.stdin.buffer:
        load = msgspec.json.decode(line, type=LoadSpec)
        with contextlib.suppress(Exception):
            for warm_up in list_warm_up_flags(load):
                prompt_cache.get_request_file(build_pass_spec(load, warm_up=warm_up))


if __name__ == "__main__":
    _generate_prompts(*sys.argv[1:])
