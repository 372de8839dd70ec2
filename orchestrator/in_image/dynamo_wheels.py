"""`dynamo_wheels.py install` installs Dynamo $DYNAMO_VERSION, unless the container has that version.

Setup scripts that were written for srt-slurm call it under this name.
"""

import os
import subprocess
import sys
from importlib import metadata

_DISTRIBUTIONS = ("ai-dynamo-runtime", "ai-dynamo")


def _is_installed(version: str) -> bool:
    try:
        return all(metadata.version(name) == version for name in _DISTRIBUTIONS)
    except metadata.PackageNotFoundError:
        return False


def main() -> int:
    version = os.environ.get("DYNAMO_VERSION")
    if sys.argv[1:] != ["install"] or not version:
        sys.exit("usage: DYNAMO_VERSION=VERSION dynamo_wheels.py install")
    if _is_installed(version):
        return 0
    index = ["--index-url", os.environ["DYNAMO_INDEX_URL"]] if os.environ.get("DYNAMO_INDEX_URL") else []
    extra_index = os.environ.get("DYNAMO_EXTRA_INDEX_URL") or "https://pypi.nvidia.com"
    requirements = [f"{name}=={version}" for name in _DISTRIBUTIONS]
    return subprocess.call(
        [sys.executable, "-m", "pip", "install", *index, "--extra-index-url", extra_index, *requirements],
        env={"PIP_BREAK_SYSTEM_PACKAGES": "1", **os.environ},
    )


if __name__ == "__main__":
    sys.exit(main())
