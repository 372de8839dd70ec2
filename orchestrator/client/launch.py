"""Starts and stops this machine's daemon."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from orchestrator.client.errors import DaemonUnreachableError
from orchestrator.host.service_directory import ServiceDirectory

_START_TIMEOUT_S = 90
_STOP_TIMEOUT_S = 20
# Variables that the daemon needs to run Python and reach the cluster. Jobs and Slurm commands use the submitter's.
_INHERITED_VARIABLES = re.compile(
    r"HOME|USER|LOGNAME|PATH|LANG|LC_ALL|LC_CTYPE|TZ|LD_LIBRARY_PATH|PYTHON(PATH|HOME|USERBASE)"
    r"|SSH_AUTH_SOCK|KRB5CCNAME|XDG_(CONFIG|DATA|CACHE)_HOME|SSL_CERT_(FILE|DIR)"
    r"|REQUESTS_CA_BUNDLE|(?i:(https?|no)_proxy)"
)
DAEMON_COMMAND = (sys.executable, "-P", "-m", "orchestrator", "daemon")


def build_daemon_environment(service_directory: ServiceDirectory) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if _INHERITED_VARIABLES.fullmatch(name)}
    return inherited | {"SLURMSERVE_HOME": str(service_directory.root)}


def start_daemon(service_directory: ServiceDirectory) -> None:
    """Return once a daemon listens. Of several callers, one starts it and the others wait."""
    with service_directory.hold_lock("start"):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _is_listening(service_directory):
            pid = service_directory.get_daemon_pid()
            if time.monotonic() > deadline:
                raise DaemonUnreachableError(
                    f"the daemon has not started within {_START_TIMEOUT_S} s",
                    hint=f"Read {service_directory.log}, then run `slurmserve daemon restart`.",
                )
            if pid is None and not _start_with_systemd(service_directory):
                _spawn_daemon(service_directory)
            else:
                time.sleep(0.02)


def stop_daemon(service_directory: ServiceDirectory) -> int | None:
    """Return the process id of the daemon that has stopped, or None when none ran. Jobs continue."""
    pid = service_directory.get_daemon_pid()
    if pid is None:
        return None
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while time.monotonic() < deadline:
            if service_directory.get_daemon_pid() != pid:
                return pid
            time.sleep(0.02)
    raise DaemonUnreachableError(
        f"the daemon, process {pid}, is still running after SIGKILL",
        hint="It is probably waiting for a hung file system.",
    )


def _is_listening(service_directory: ServiceDirectory) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(service_directory.socket_address) == 0


def _start_with_systemd(service_directory: ServiceDirectory) -> bool:
    """Return whether systemd started the daemon. If not, a direct start either works or shows the cause."""
    try:
        argv = ["systemctl", "--user", "start", "--", service_directory.unit.read_text()]
        subprocess.run(argv, capture_output=True, check=True, timeout=_START_TIMEOUT_S)
    except OSError, subprocess.SubprocessError:
        return False
    return service_directory.get_daemon_pid() is not None


def _spawn_daemon(service_directory: ServiceDirectory) -> None:
    """Return when the daemon closes its inherited output, which it does once it serves or exits."""
    try:
        output = subprocess.run(
            [*DAEMON_COMMAND, "run", "--detach"],
            env=build_daemon_environment(service_directory),
            cwd="/",
            umask=0o022,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_START_TIMEOUT_S,
        ).stdout
    except subprocess.TimeoutExpired:
        return
    if output.strip() and service_directory.get_daemon_pid() is None:
        raise DaemonUnreachableError(f"the daemon cannot start: {output.strip().removeprefix('error: ')}")
