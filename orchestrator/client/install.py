"""Installs the daemon as a systemd user unit or a cron job."""

import hashlib
import os
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path

from orchestrator.client.launch import DAEMON_COMMAND, build_daemon_environment, start_daemon, stop_daemon
from orchestrator.host import paths
from orchestrator.host.files import replace_file
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.errors import SlurmserveError

_CHECKSUM_PREFIX = b"# Written by `slurmserve daemon install`. sha256: "
_SYSTEMCTL = ("systemctl", "--user")
# These refer to sockets and credentials that expire with the login session.
_SESSION_VARIABLES = ("SSH_AUTH_SOCK", "KRB5CCNAME")


def render_unit(service_directory: ServiceDirectory) -> str:
    settings = [
        f"ExecStart={' '.join(_quote_unit_value(word).replace('$', '$$') for word in (*DAEMON_COMMAND, 'run'))}"
    ]
    settings += [
        f"Environment={_quote_unit_value(f'{name}={value}')}"
        for name, value in _get_service_environment(service_directory).items()
    ]
    template = (paths.get_shipped_directory("deploy") / "slurmserve.service").read_text()
    text = re.sub("(?m)^ExecStart=.*", lambda _: "\n".join(settings), template)
    # Login nodes share the user's home directory, and so this file, but only one may run the daemon.
    return text.replace("[Unit]\n", f"[Unit]\nConditionHost={socket.gethostname()}\n")


def install_unit(service_directory: ServiceDirectory) -> str:
    no_systemd = "Where there is no user systemd, use `slurmserve daemon install --cron`."
    _run_command([*_SYSTEMCTL, "daemon-reload"], hint=no_systemd)
    file = _get_unit_path(service_directory)
    backup_notice = _write_generated_file(file, render_unit(service_directory))
    _run_command([*_SYSTEMCTL, "daemon-reload"])
    _run_command([*_SYSTEMCTL, "enable", file.name])
    service_directory.unit.write_text(file.name)
    with service_directory.hold_lock("start"):
        stop_daemon(service_directory)
        _run_command([*_SYSTEMCTL, "restart", file.name], hint=f"Read `journalctl --user -u {file.name}`.")
    return f"{backup_notice}Installed and started {file}.\nTo keep it running after you log out: loginctl enable-linger"


def uninstall_unit(service_directory: ServiceDirectory) -> str:
    file = _get_unit_path(service_directory)
    if not file.exists():
        return "No unit is installed."
    _run_command([*_SYSTEMCTL, "disable", "--now", file.name])
    backup_notice = _back_up_edited_file(file)
    file.unlink(missing_ok=True)
    service_directory.unit.unlink(missing_ok=True)
    _run_command([*_SYSTEMCTL, "daemon-reload"])
    return f"{backup_notice}Stopped and removed {file}."


def render_cron_lines(service_directory: ServiceDirectory) -> str:
    start = f"/bin/sh {shlex.quote(str(_get_cron_script_path(service_directory)))}".replace("%", r"\%")
    return "".join(
        f"{schedule} {start} # {_get_service_name(service_directory)}\n" for schedule in ("@reboot", "*/5 * * * *")
    )


def install_cron(service_directory: ServiceDirectory) -> str:
    other_lines = _read_other_cron_lines(service_directory)
    # A script, since cron limits the line length and would expose the environment in a command line.
    exports = [
        f"export {name}={shlex.quote(value)}\n" for name, value in _get_service_environment(service_directory).items()
    ]
    script = "".join([*exports, f"exec {shlex.join([*DAEMON_COMMAND, 'start'])}\n"])
    backup_notice = _write_generated_file(_get_cron_script_path(service_directory), script)
    _run_command(["crontab", "-"], stdin=other_lines + render_cron_lines(service_directory))
    start_daemon(service_directory)
    return f"{backup_notice}The daemon runs. cron starts it after a reboot, and within five minutes of an exit."


def uninstall_cron(service_directory: ServiceDirectory) -> str:
    _run_command(["crontab", "-"], stdin=_read_other_cron_lines(service_directory))
    backup_notice = _back_up_edited_file(_get_cron_script_path(service_directory))
    _get_cron_script_path(service_directory).unlink(missing_ok=True)
    return f"{backup_notice}cron no longer starts the daemon."


def _write_generated_file(path: Path, text: str) -> str:
    """Write `text` and its checksum. Return the notice from `_back_up_edited_file`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    backup_notice = _back_up_edited_file(path)
    # A proxy's URL can hold a password.
    replace_file(path, _append_checksum(text.encode()), mode=0o600)
    return backup_notice


def _append_checksum(content: bytes) -> bytes:
    return content + _CHECKSUM_PREFIX + hashlib.sha256(content).hexdigest().encode() + b"\n"


def _back_up_edited_file(path: Path) -> str:
    """Rename `path` to a backup if its checksum shows an edit. Return a notice of that, or an empty string."""
    if not path.is_file():
        return ""
    content = path.read_bytes()
    if content == _append_checksum(content.rpartition(_CHECKSUM_PREFIX)[0]):
        return ""
    backup = path.rename(path.with_name(f"{path.name}.backup-{time.time_ns() // 1_000_000}"))
    return f"{path.name} may hold your own changes, so it is kept as {backup}.\n"


def _read_other_cron_lines(service_directory: ServiceDirectory) -> str:
    lines = _run_command(["crontab", "-l"], ignored_error="no crontab for").splitlines()
    return "".join(f"{line}\n" for line in lines if not line.endswith(f"# {_get_service_name(service_directory)}"))


def _get_service_name(service_directory: ServiceDirectory) -> str:
    if "SLURMSERVE_HOME" not in os.environ:
        return "slurmserve"
    return f"slurmserve-{hashlib.sha256(os.fsencode(service_directory.root)).hexdigest()[:8]}"


def _get_config_directory() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _get_unit_path(service_directory: ServiceDirectory) -> Path:
    return _get_config_directory() / "systemd" / "user" / f"{_get_service_name(service_directory)}.service"


def _get_cron_script_path(service_directory: ServiceDirectory) -> Path:
    return _get_config_directory() / "slurmserve" / f"start-{_get_service_name(service_directory)}.sh"


def _get_service_environment(service_directory: ServiceDirectory) -> dict[str, str]:
    return {
        name: value
        for name, value in build_daemon_environment(service_directory).items()
        if name not in _SESSION_VARIABLES
    }


def _quote_unit_value(text: str) -> str:
    """Quote `text` as one word of a unit file (systemd.syntax), escaping specifiers."""
    return '"' + text.translate(str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "%": "%%"})) + '"'


def _run_command(argv: list[str], *, stdin: str = "", hint: str = "", ignored_error: str | None = None) -> str:
    """Return the standard output. A failure raises, unless its standard error contains `ignored_error`."""
    try:
        process = subprocess.run(
            argv, input=stdin, capture_output=True, errors="surrogateescape", env=os.environ | {"LC_ALL": "C"}
        )
    except OSError as error:
        raise SlurmserveError(f"cannot run {argv[0]}: {error.strerror}", hint=hint) from error
    if process.returncode and not (ignored_error and ignored_error in process.stderr):
        raise SlurmserveError(f"`{shlex.join(argv)}` failed: {process.stderr.strip()}", hint=hint)
    return process.stdout
