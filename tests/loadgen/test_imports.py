"""Start-up time: each process imports only the libraries that it needs at once."""

import subprocess
import sys

import pytest

TOKENIZER_LIBRARIES = {"tokenizers", "transformers", "jinja2", "huggingface_hub"}


@pytest.mark.parametrize(
    ("module", "excluded"),
    [
        ("orchestrator.supervisor.benchmark.benchmark_runner", {"numpy", *TOKENIZER_LIBRARIES}),
        ("orchestrator.loadgen.sending.sender_process", {"numpy", *TOKENIZER_LIBRARIES}),
        ("orchestrator.loadgen.job_step", TOKENIZER_LIBRARIES),
    ],
)
def test_slow_libraries_are_not_imported_at_start_up(module, excluded):
    code = f"import sys, {module}; print(*sys.modules)"
    assert excluded.isdisjoint(subprocess.check_output([sys.executable, "-c", code], text=True).split())
