"""Dumps the stacks of a hung step's processes before they are killed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from orchestrator.gpu.registry import DEFAULT_GPU_VENDOR, detect_gpu_vendor
from orchestrator.supervisor.agent.process_tracker import TrackedProcess, read_proc
from orchestrator.supervisor.agent.tool_runner import run_tool

_TIMEOUT_S = 3.0
_MAX_PROCESSES = 32


def _describe_process(process: TrackedProcess) -> str:
    name, wait_channel, kernel_stack = (
        read_proc(process.pid, part).decode(errors="replace").strip() for part in ("comm", "wchan", "stack")
    )
    _, python_stack = run_tool(["py-spy", "dump", "--nonblocking", "--pid", str(process.pid)], _TIMEOUT_S)
    header = f"== pid {process.pid} ({name}), state {process.state}, waiting in {wait_channel}"
    return f"{header}\n{kernel_stack}\n{python_stack}"


def dump_stacks(processes: Sequence[TrackedProcess]) -> str:
    vendor = detect_gpu_vendor() or DEFAULT_GPU_VENDOR
    with ThreadPoolExecutor(_MAX_PROCESSES + 1) as pool:
        gpu_state = pool.submit(run_tool, vendor.state_dump_argv, _TIMEOUT_S)
        stacks = pool.map(_describe_process, processes[:_MAX_PROCESSES])
        return "\n".join([*stacks, f"== GPUs\n{gpu_state.result()[1]}"])
