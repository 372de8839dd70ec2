"""`slurmserve daemon` and auto-start: one private, detached daemon per home directory."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import __version__
from tests.support.jobs import read_process_env
from tests.support.service import DaemonUnderTest
from tests.support.wait import wait_until


@pytest.fixture
def daemon(tmp_path):
    """A home directory without a running daemon or Slurm."""
    with DaemonUnderTest(tmp_path / "home") as instance:
        yield instance


def read_started_pids(daemon):
    lines = map(json.loads, daemon.home.log.read_text().splitlines())
    return [line["pid"] for line in lines if line["event"] == "started"]


def test_commands_that_start_at_once_share_one_private_detached_daemon(daemon, tmp_path):
    assert daemon.json("daemon", "status", status=1) == [{"running": False}]

    commands = [daemon.start("status", env={"FIRST_SUBMITTER": "1"}, cwd=tmp_path) for _ in range(4)]

    assert [command.communicate() for command in commands] == [("No jobs.\n", "")] * 4
    [status] = daemon.json("daemon", "status")
    pid = status["pid"]
    assert read_started_pids(daemon) == [pid]
    assert stat.S_IMODE(daemon.home.socket.stat().st_mode) == 0o600
    assert stat.S_IMODE(daemon.home.path.stat().st_mode) == 0o700
    assert "SLURMSERVE_HOME" in read_process_env(pid) and "FIRST_SUBMITTER" not in read_process_env(pid)
    assert Path(f"/proc/{pid}/cwd").readlink() == Path("/")
    assert os.getsid(pid) != os.getsid(0)
    assert f"already runs here, as process {pid}" in daemon.run("daemon", "run", status=1).stderr

    assert str(pid) in daemon.run("daemon", "stop").stdout
    assert not daemon.home.socket.exists() and not read_process_env(pid)
    assert daemon.run("daemon", "stop").stdout == "No daemon runs.\n"
    assert daemon.home.crash_log.read_text() == ""


def test_a_mistyped_command_and_a_stopped_lab_give_hints(daemon):
    assert "Did you mean 'submit'?" in daemon.run("sbmit", status=2).stderr
    assert "slurmserve lab up" in daemon.run("submit", "r.yaml", "--cluster", "lab", status=1).stderr
    assert daemon.home.get_daemon_pid() is None


def test_a_killed_daemon_is_replaced_in_a_home_too_long_for_a_socket(tmp_path):
    with DaemonUnderTest(tmp_path / ("long " * 40)) as daemon:
        first = daemon.client.info().pid
        os.kill(first, signal.SIGKILL)

        assert daemon.client.info().pid != first
        assert daemon.home.socket.is_socket()


@pytest.mark.parametrize("directory, mode", [("", 0o777), ("service", 0o755)])
def test_a_home_that_is_open_to_others_is_refused(daemon, directory, mode):
    (daemon.home.root / directory).chmod(mode)

    assert "open to other users" in daemon.run("status", status=1).stderr

    (daemon.root / directory).chmod(0o700)
    assert daemon.home.get_daemon_pid() is None


@pytest.mark.skipif(os.getuid() != 0, reason="chown requires root")
def test_a_home_of_another_account_is_refused(daemon):
    os.chown(daemon.home.root, 65534, 65534)

    assert "belongs to another account" in daemon.run("status", status=1).stderr

    os.chown(daemon.root, 0, 0)


def test_a_failure_to_start_is_reported_with_its_cause(daemon):
    daemon.home.log.mkdir()

    error = daemon.run("status", status=1).stderr

    assert f"the daemon cannot start: {daemon.home.log}: Is a directory" in error


def test_a_newer_cli_replaces_the_daemon(daemon):
    older = "import orchestrator; orchestrator.__version__ = '0.0.1'; import orchestrator.__main__"
    with subprocess.Popen([sys.executable, "-c", older, "daemon", "run"], env=daemon.env) as old:
        wait_until(daemon.home.socket.exists)

        daemon.run("status")

        assert old.wait(timeout=60) == 0
    assert daemon.client.info().version == __version__


def test_the_daemon_starts_even_if_its_port_is_in_use(daemon):
    url = daemon.get_url()
    port = int(url.rpartition(":")[2])
    daemon.run("daemon", "stop")

    with socket.create_server(("127.0.0.1", port)):
        info = daemon.client.info()
        assert info.url is None
        assert "Address already in use" in info.listen_error
    daemon.run("daemon", "restart")

    assert daemon.client.info().url == url


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    with DaemonUnderTest(tmp_path / 'a "50%" home') as daemon:
        unit = tmp_path / "slurmserve.service"
        unit.write_text(daemon.run("daemon", "install", "--print", env={"HF_TOKEN": "planted"}).stdout)

    verification = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)

    assert verification.returncode == 0
    assert unit.name not in verification.stderr
    assert f'Environment="SLURMSERVE_HOME={tmp_path}/a \\"50%%\\" home"' in unit.read_text()
    assert "planted" not in unit.read_text()


def test_the_daemon_notifies_systemd_when_ready(daemon, tmp_path):
    name = f"slurmserve-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        process = daemon.start("daemon", "run", env={"NOTIFY_SOCKET": f"@{name}"})

        assert manager.recv(100) == b"READY=1"
    assert daemon.client.info().pid == process.pid
    process.terminate()
    process.communicate()
    assert process.returncode == 0


def test_cron_starts_the_daemon_and_other_entries_stay(daemon, tmp_path):
    # The real crontab would change the table of whoever runs the tests.
    table, crontab = tmp_path / "table", tmp_path / "crontab"
    table.write_text("0 3 * * * backup\n")
    crontab.write_text(f'#!/bin/sh\nif [ "$1" = -l ]; then cat {table}; else cat > {table}; fi\n')
    crontab.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_CONFIG_HOME": str(tmp_path / "config")}

    for _ in range(2):
        daemon.run("daemon", "install", "--cron", env=env)

    backup, reboot, _ = table.read_text().splitlines()
    daemon.run("daemon", "stop")
    subprocess.run(reboot.removeprefix("@reboot "), shell=True, env={}, check=True)
    assert daemon.home.get_daemon_pid()
    daemon.run("daemon", "uninstall", "--cron", env=env)
    assert table.read_text() == f"{backup}\n" == "0 3 * * * backup\n"


def test_install_starts_the_daemon_through_systemd(daemon, tmp_path):
    env = {"XDG_CONFIG_HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "DBUS_SESSION_BUS_ADDRESS": ""}
    assert "install --cron" in daemon.run("daemon", "install", env=env, status=1).stderr

    # A user manager cannot be started privately, so this stub only records its arguments.
    calls, systemctl = tmp_path / "calls", tmp_path / "systemctl"
    systemctl.write_text(f'#!/bin/sh\necho "$2" >> {calls}\n')
    systemctl.chmod(0o755)
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    daemon.run("daemon", "install", env=env)
    [unit] = tmp_path.glob("systemd/user/*.service")
    daemon.run("status", env=env)
    daemon.run("daemon", "uninstall", env=env)

    subcommands = [call for call in calls.read_text().split() if call != "daemon-reload"]
    assert subcommands == ["enable", "restart", "start", "disable"]
    assert list(unit.parent.iterdir()) == []

    for command in ("install", "uninstall"):
        daemon.run("daemon", "install", env=env)
        unit.write_text(edited := unit.read_text() + f"Nice=5 # before {command}\n")
        output = daemon.run("daemon", command, env=env).stdout
        [backup] = unit.parent.glob("*.backup-*")
        assert backup.read_text() == edited and str(backup) in output
        backup.unlink()
