"""A forward hook for SGLang's `--forward-hooks`, which delays the last rank when a test creates a file.

It runs in the engine's Python. The other ranks wait for that rank in their next collective.
"""

import time
from pathlib import Path

_MIN_PREFILL_TOKENS = 100


def compute_prefill(deadline):
    """Like a host thread that waits for a GPU, this uses the CPU and touches no new memory."""
    while time.monotonic() < deadline:
        pass


def compile_kernels(deadline):
    """Compile inside the process, with no subprocess and no log line."""
    source = "\n".join(f"def kernel_{index}(x): return x * {index}" for index in range(20_000))
    while time.monotonic() < deadline:
        compile(source, "kernels", "exec")


def build_hook(config):
    from torch import distributed

    def run_faults(_module, inputs, _output):
        if distributed.get_rank() != distributed.get_world_size() - 1 or len(inputs[0]) < _MIN_PREFILL_TOKENS:
            return
        # The readiness probe has a long prompt too. The test links the attempt's events here.
        if '"kind":"ready"' not in Path(config["directory"], "events.jsonl").read_text():
            return
        for name, run in (("prefill", compute_prefill), ("compile", compile_kernels), ("spin", compute_prefill)):
            if (path := Path(config["directory"], name)).exists():
                duration_s = float(path.read_text())
                path.rename(path.with_suffix(".started"))
                run(time.monotonic() + duration_s)
                path.with_suffix(".ended").touch()

    return run_faults
