"""The Git commit of this installation of slurmserve."""

import contextlib
import functools
import re
from pathlib import Path
lazy import subprocess

COMMIT_FILE = "commit.txt"
"""In the package's directory. The build of a wheel and `cluster setup` write it."""
_PACKAGE = Path(__file__).resolve().parent.parent


@functools.cache
def get_source_commit(package: Path = _PACKAGE) -> str | None:
    """Return None for a copy of the source that is neither built nor a checkout."""
    text = ""
    with contextlib.suppress(OSError):
        is_checkout = (package.parent / ".git").exists()
        text = _read_head(package.parent) if is_checkout else (package / COMMIT_FILE).read_text()
    return text.strip() if re.fullmatch(r"[0-9a-f]{40,64}\s*", text) else None


def _read_head(checkout: Path) -> str:
    """Compute nodes often have no `git`, so it runs only for a layout other than a plain clone's."""
    with contextlib.suppress(OSError):
        head = (checkout / ".git/HEAD").read_text()
        return (checkout / ".git" / head[5:].strip()).read_text() if head.startswith("ref: ") else head
    argv = ["git", "-c", f"safe.directory={checkout}", "rev-parse", "HEAD"]
    return subprocess.run(argv, cwd=checkout, capture_output=True, text=True, check=False).stdout
