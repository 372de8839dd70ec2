"""Records the logs in `tests/diagnosis/recorded` again. It needs root, for its own network, mounts and host name.

python -m tests.diagnosis.recording [PATTERN...]
"""

import fnmatch
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from orchestrator.lab.engines import install_programs
from tests.diagnosis.recording.runner import Runner
from tests.diagnosis.recording.scenarios import SCENARIOS
from tests.support.engines import generate_tiny_model
from tests.support.shared import CHECKOUT

RECORDED_DIRECTORY = Path(__file__).parents[1] / "recorded"


def isolate_process():
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS | os.CLONE_NEWUTS)
    socket.sethostname("localhost")
    for command in ("ip link set lo up", "mount --make-rprivate /", "mount -t tmpfs tmpfs /tmp"):
        subprocess.run(command.split(), check=True)


def record_scenario(name, scenario):
    programs = install_programs(scenario.engine)
    python_prefix = (programs / "python").resolve().parents[1]
    neutral_paths = {programs.parent: "/opt/venv", python_prefix: "/usr", CHECKOUT: "/opt/slurmserve"}
    with tempfile.TemporaryDirectory() as directory:
        try:
            with Runner(scenario.engine, Path(directory)) as runner:
                scenario.run(runner)
        finally:
            shutil.rmtree(RECORDED_DIRECTORY / name, ignore_errors=True)
            (RECORDED_DIRECTORY / name).mkdir(parents=True)
            for log in Path(directory).iterdir():
                content = log.read_bytes()
                for path, neutral_path in neutral_paths.items():
                    content = content.replace(bytes(path), neutral_path.encode())
                (RECORDED_DIRECTORY / name / log.name).write_bytes(content)


def main():
    generate_tiny_model()
    isolate_process()
    failed_names = []
    for name, scenario in SCENARIOS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in sys.argv[1:] or ["*"]):
            print(name, flush=True)
            try:
                record_scenario(name, scenario)
            except Exception:
                traceback.print_exc(limit=-1)
                failed_names.append(name)
    sys.exit(f"These scenarios did not run as written: {' '.join(failed_names)}" if failed_names else 0)


main()
