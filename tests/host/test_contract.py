"""The Host contract, on this machine and through a real sshd."""

import asyncio
import os
import socket
from pathlib import Path

import pytest

from orchestrator.host.base import COMMAND_NOT_FOUND, CommandResult, HostUnreachableError
from orchestrator.host.factory import create_host
from tests.support.wait import wait_until, wait_until_async


@pytest.fixture(params=[None, "login"], ids=["local", "ssh"])
def target(request):
    if request.param:
        request.getfixturevalue("sshd")
    return request.param


@pytest.fixture
async def host(target):
    host = create_host(target)
    yield host
    await host.close()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


async def test_a_command_gets_its_arguments_variables_and_stdin_unchanged(host, tmp_path):
    special_text = "a 'b' \"c\" $HOME `id` \\n \n\n* é !"
    directory = tmp_path / "a $directory"
    directory.mkdir()
    script = 'printf "%s|%s|%s|" "$1" "$VALUE" "$PWD"; cat; echo said >&2; exit 3'

    result = await host.run_command(
        ["sh", "-c", script, "-", special_text], env={"VALUE": special_text}, cwd=str(directory), stdin=b"one\ntwo"
    )

    assert result == CommandResult(3, f"{special_text}|{special_text}|{directory}|one\ntwo", "said\n")
    assert (await host.run_command(["cat"], stdin=b"x" * 3_000_000)).stdout == "x" * 3_000_000
    assert (await host.run_command(["sh", "-c", "kill -9 $$"])).status == -9
    assert (await host.run_command(["no-such-program"])).status == COMMAND_NOT_FOUND
    assert (await host.run_command(["true"], cwd="/no/such/directory")).status == COMMAND_NOT_FOUND


async def test_variables_are_inherited_only_when_asked_and_never_in_an_argv(host):
    secret = os.urandom(8).hex()
    script = 'echo "$HOME"; cat /proc/[0-9]*/cmdline 2>/dev/null'

    inheriting = await host.run_command(["sh", "-c", script], env={"HF_TOKEN": secret})
    bare = await host.run_command(["printenv", "HOME", "PATH"], env={"PATH": "/nowhere"}, inherit_env=False)

    assert inheriting.stdout.startswith("/") and "cmdline" in inheriting.stdout
    assert secret not in inheriting.stdout
    assert bare.stdout == "/nowhere\n"


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_a_timeout_or_cancellation_kills_the_command_and_its_children(host, tmp_path, ending):
    await host.run_command(["true"])
    marker = tmp_path / "pid"
    argv = ["sh", "-c", f"sleep 600 & echo $! > {marker}.new; mv {marker}.new {marker}; wait"]
    task = asyncio.create_task(host.run_command(argv, timeout_s=2 if ending == "timeout" else 600))
    await wait_until_async(marker.exists)

    if ending == "cancel":
        task.cancel()
    with pytest.raises(HostUnreachableError if ending == "timeout" else asyncio.CancelledError):
        await task

    await wait_until_async(lambda: not is_alive(int(marker.read_text())))


async def test_more_commands_at_once_than_sshd_allows_sessions(host):
    results = await asyncio.gather(*(host.run_command(["echo", str(n)]) for n in range(30)))

    assert [result.stdout for result in results] == [f"{n}\n" for n in range(30)]


async def test_file_operations(host, tmp_path):
    directory = tmp_path / "a" / "b [c]"
    file = directory / "fïle"
    large = os.urandom(1_000_000)

    for _ in range(2):
        await host.make_dir(directory, mode=0o700)
    await host.write_file(file, b"old")
    await host.write_file(file, b"hello", mode=0o600)
    await host.append_file(file, large)
    (directory / "link").symlink_to(tmp_path)
    (directory / "nowhere").symlink_to("missing")

    assert (directory.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    assert await host.read_file(file) == b"hello" + large
    assert await host.read_file(file, offset=1, limit=3) == b"ell"
    assert await host.read_file(file, offset=1_000_000, limit=99) == large[-5:]
    assert await host.read_file(file, offset=2_000_000) == await host.read_file(file, limit=0) == b""
    assert [(entry.name, entry.is_dir) for entry in await host.list_dir(directory)] == [("fïle", False), ("link", True)]
    entry = await host.stat_path(file)
    assert (entry.size, int(entry.modified_at)) == (1_000_005, int(file.stat().st_mtime))
    assert await host.resolve_path(directory / "link" / "x" / "y") == tmp_path / "x" / "y"

    await host.write_file(directory / "other", b"replaces")
    await host.rename_path(directory / "other", file)
    assert file.read_bytes() == b"replaces"
    await host.remove_path(directory / "link")
    await host.remove_path(tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


async def test_a_missing_path_raises_the_same_errors_on_every_host(host, tmp_path):
    missing = tmp_path / "no" / "file"
    calls = [host.read_file, host.list_dir, host.remove_path, lambda path: host.write_file(path, b"")]

    assert await host.stat_path(missing) is None
    for call in (*calls, lambda path: host.rename_path(path, tmp_path / "x")):
        with pytest.raises(FileNotFoundError):
            await call(missing)
    (tmp_path / "directory" / "full").mkdir(parents=True)
    with pytest.raises(OSError):
        await host.write_file(tmp_path / "directory", b"")
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]


async def test_connections_are_made_from_the_host(host):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        reader, writer = await host.open_connection(*address)
        with server.accept()[0] as peer:
            peer.sendall(b"hello")
        assert await reader.read() == b"hello"
        writer.close()

    with pytest.raises(OSError):
        await host.open_connection(*address)


async def test_a_local_command_that_is_cancelled_while_it_starts_is_killed_too(tmp_path):
    marker = tmp_path / "pid"
    script = f"sleep 600 & echo $! > {marker}.new; mv {marker}.new {marker}; wait"
    task = asyncio.create_task(create_host(None).run_command(["sh", "-c", script]))
    for _ in range(2):
        await asyncio.sleep(0)
    wait_until(marker.exists)  # blocks the loop, so asyncio has not yet connected the pipes

    task.cancel()

    await wait_until_async(lambda: not is_alive(int(marker.read_text())))
    assert (await asyncio.wait([task]))[0].pop().cancelled()
