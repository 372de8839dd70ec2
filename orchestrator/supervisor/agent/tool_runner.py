"""Runs external tools on the node."""

import subprocess
from collections.abc import Sequence

_TIMEOUT_STATUS, _NOT_FOUND_STATUS = 124, 127


def run_tool(argv: Sequence[str], timeout_s: float = 60.0) -> tuple[int, str]:
    """Return the exit status and the combined output. A timeout or a missing tool gets a shell's status."""
    try:
        result = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except FileNotFoundError:
        return _NOT_FOUND_STATUS, f"{argv[0]} is not installed\n"
    except subprocess.TimeoutExpired:
        return _TIMEOUT_STATUS, f"{argv[0]} timed out after {timeout_s:.0f} s"
    return result.returncode, result.stdout
