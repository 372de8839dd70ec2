"""Starts the real programs of one scenario, injects faults, and collects their logs."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from functools import cache
from pathlib import Path

import httpx

from orchestrator.lab.engines import LAB_ENGINES, install_programs
from tests.support.engines import generate_tiny_model
from tests.support.wait import wait_until

TIMEOUT_S = 100
_PRELOADED_MODULES = {
    "sglang": ("sglang.srt.entrypoints.http_server", "sglang.srt.managers.tp_worker", "sglang.srt.models.llama"),
    "vllm": (
        "vllm.entrypoints.cli.serve",
        "vllm.entrypoints.cli.benchmark.main",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.llama",
    ),
}


def build_variables(engine):
    return {
        "PATH": f"{install_programs(engine)}:{os.defpath}:/usr/sbin",
        "HOME": "/tmp/home",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "ETCD_ENDPOINTS": "http://127.0.0.1:2379",
        "ETCD_LEASE_TTL": "8",
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH_WAIT_SECS": "1",
        # SGLang uses NCCL whenever the library loads, even on a CPU.
        "SGLANG_NCCL_SO_PATH": "/dev/null",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        **LAB_ENGINES[engine].get_variables(rootless=True),
    }


@cache
def start_fork_server(engine):
    argv = ["python", Path(__file__).with_name("fork_server.py"), *_PRELOADED_MODULES[engine]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(argv, env=build_variables(engine), text=True, bufsize=1, cwd="/tmp", **pipes)


def list_session(session_id):
    """Return the title of each live process of a session, by its id."""
    titles = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, session = (path / "stat").read_text().rpartition(")")[2].split()[:4]
            if int(session) == session_id and state != "Z":
                titles[int(path.name)] = (path / "cmdline").read_text()
    return titles


class Process:
    def __init__(self, pid, log):
        self.pid, self.log = pid, log

    @property
    def has_exited(self):
        return self.log.exists() and self.pid not in list_session(self.pid)

    def wait_for_text(self, pattern):
        wait_until(lambda: self.has_logged(pattern) or self.has_exited, timeout_s=TIMEOUT_S, interval_s=0.5)

    def has_logged(self, pattern):
        return self.log.exists() and re.search(pattern, self.log.read_text(errors="replace"), re.MULTILINE)

    def wait_for_exit(self):
        wait_until(lambda: self.has_exited, timeout_s=TIMEOUT_S, interval_s=0.5)

    def wait_for_exit_or_hang(self, timeout_s=20):
        """Some faults leave a server running. Its log then ends where a supervisor would kill it."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.has_exited, timeout_s=timeout_s, interval_s=0.5)

    def send_signal(self, signal_number, title):
        """Signal the last process whose title contains `title`."""
        os.kill(max(pid for pid, text in list_session(self.pid).items() if title in text), signal_number)

    def stop(self, signal_number=signal.SIGTERM):
        """Signal every process, as Slurm does, and wait for the exit."""
        for pid in list_session(self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal_number)
        self.wait_for_exit()


class Runner(contextlib.ExitStack):
    """Kills all of the scenario's processes on exit. `model` is a copy of the tiny model that it may damage."""

    def __init__(self, engine, log_directory):
        super().__init__()
        self.engine, self.log_directory = engine, log_directory
        self.model = Path(shutil.copytree(generate_tiny_model(), "/tmp/model"))
        self.callback(shutil.rmtree, self.model, ignore_errors=True)

    def start_module(self, log_name, command, limits=None, **variables):
        server, log = start_fork_server(self.engine), self.log_directory / log_name
        launch = {"argv": command.split(), "log": str(log), "variables": variables, "limits": limits or {}}
        print(json.dumps(launch), file=server.stdin)
        return self._track_process(int(server.stdout.readline()), log)

    def start_program(self, log_name, command, **variables):
        log, variables = self.log_directory / log_name, build_variables(self.engine) | variables
        with log.open("ab") as file:
            child = subprocess.Popen(
                command.split(), stdout=file, stderr=file, env=variables, cwd="/tmp", start_new_session=True
            )
        self.callback(child.wait)
        return self._track_process(child.pid, log)

    def _track_process(self, pid, log):
        process = Process(pid, log)
        self.callback(process.stop, signal.SIGKILL)
        return process

    def edit_config(self, **changes):
        path = self.model / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def occupy_port(self, port):
        self.enter_context(socket.create_server(("", port)))

    def fill_disk(self, directory):
        """Mount a filesystem with no free space on `directory`."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", directory], check=True)
        self.callback(subprocess.run, ["umount", "-l", directory], check=True)
        Path(directory, "filler").write_bytes(bytes(4096))


def send_completion(port=8000, timeout_s=20, **fields):
    """Return whether the server answers a completion request with the status 200."""
    body = {"model": "tiny", "prompt": "one two three", "max_tokens": 48, "ignore_eos": True} | fields
    with contextlib.suppress(httpx.HTTPError):
        url = f"http://127.0.0.1:{port}/v1/completions"
        return httpx.post(url, json=body, timeout=timeout_s, trust_env=False).is_success
    return False


@contextlib.contextmanager
def open_stream():
    """Keep a long completion in flight, from its first chunk on."""
    body = {"model": "tiny", "prompt": "one", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    url = "http://127.0.0.1:8000/v1/completions"
    with httpx.stream("POST", url, json=body, timeout=TIMEOUT_S, trust_env=False) as response:
        chunks = response.iter_raw()
        next(chunks)
        yield


def wait_for_completion(*processes, port=8000):
    wait_until(lambda: send_completion(port) or any(p.has_exited for p in processes), timeout_s=TIMEOUT_S, interval_s=1)
    assert not any(process.has_exited for process in processes), "a process exited before the first completion"
