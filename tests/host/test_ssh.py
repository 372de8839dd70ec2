import asyncio
import subprocess

import pytest

from orchestrator.host.base import HostUnreachableError
from orchestrator.host.factory import create_host
from orchestrator.host.ssh import SshHost
from orchestrator.host.ssh_connection import SshConnection
from orchestrator.model.errors import UsageError
from tests.support.wait import wait_until_async


@pytest.fixture
async def host(sshd):
    host = create_host("login")
    yield host
    await host.close()


async def test_all_operations_share_one_connection_that_reopens_after_a_drop(sshd, host, tmp_path):
    started = tmp_path / "started"
    await asyncio.gather(
        host.run_command(["true"]), host.stat_path(tmp_path), host.run_command(["true"]), host.list_dir(tmp_path)
    )
    task = asyncio.create_task(host.run_command(["sh", "-c", f"touch {started}; while echo; do sleep 0.1; done"]))
    await wait_until_async(started.exists)
    assert sshd.connection_count == 1

    sshd.drop_connections()
    with pytest.raises(HostUnreachableError, match="ssh login"):
        await task

    assert await host.stat_path(started)
    assert (await host.run_command(["echo", "back"])).stdout == "back\n"
    assert sshd.connection_count == 2


async def test_keepalives_detect_an_unresponsive_connection(sshd, tmp_path):
    host = SshHost(SshConnection("login", keepalive_s=0.5))
    await host.stat_path(tmp_path)

    sshd.is_dropping_traffic = True
    with pytest.raises(HostUnreachableError):
        await host.stat_path(tmp_path)

    sshd.is_dropping_traffic = False
    assert await host.stat_path(tmp_path)
    await host.close()


async def test_a_jump_host_from_the_ssh_config_is_used(sshd):
    host = create_host("inner")

    assert (await host.run_command(["echo", "inside"])).stdout == "inside\n"
    assert sshd.connection_count == 2
    await host.close()


async def test_programs_that_only_the_login_profile_adds_are_found(sshd, host, tmp_path):
    (tmp_path / "site-tool").write_text("#!/bin/sh\necho found\n")
    (tmp_path / "site-tool").chmod(0o755)
    (sshd.remote_home / ".bash_profile").write_text(f"echo Welcome; PATH={tmp_path}:$PATH\n")

    assert (await host.run_command(["site-tool"])).stdout == "found\n"


@pytest.mark.parametrize("known_hosts_state", ["no file", "no key", "another key"])
async def test_a_host_whose_key_is_not_known_is_refused(sshd, host, tmp_path, known_hosts_state):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    other_entry = f"[127.0.0.1]:{sshd.port} {(tmp_path / 'key.pub').read_text()}"
    sshd.known_hosts.write_text(other_entry if known_hosts_state == "another key" else "")
    if known_hosts_state == "no file":
        sshd.known_hosts.unlink()

    with pytest.raises(HostUnreachableError, match="known_hosts"):
        await host.run_command(["touch", str(tmp_path / "ran")])
    assert not (tmp_path / "ran").exists()


async def test_a_refused_login_has_a_hint_and_is_not_retried_immediately(sshd, host):
    sshd.authorized_keys.write_text("")

    for _ in range(3):
        with pytest.raises(HostUnreachableError, match="ssh-agent"):
            await host.run_command(["true"])
    assert sshd.connection_count == 1


@pytest.mark.parametrize("target", ["", "-oProxyCommand=x", "a b", "host:port", "host:99999"])
def test_a_malformed_target_is_a_usage_error(target):
    with pytest.raises(UsageError, match=r"\[user@\]host"):
        create_host(target)
