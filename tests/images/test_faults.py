"""No failure of an import leaves a file that a job could mistake for a valid image."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.images.errors import ImageError
from orchestrator.images.locks import EntryLock
from orchestrator.images.records import ImageRecord
from orchestrator.images.store import IMAGE_FILE, CacheStore
from tests.support.image_cache import ImageCacheHarness, build_image_plan, read_image_file, wait_while_running
from tests.support.wait import wait_until


def get_importer_pid(cache):
    return int(re.search(r"process (\d+)", cache.read_lock_holder()["who"])[1])


def assert_recovers(cache, proxy):
    assert cache.find_cached(build_image_plan(main=proxy.shell)).images == {}
    for shim in cache.shims.iterdir():
        shim.unlink()
    assert read_image_file(cache.prepare_image(proxy.shell), "etc/group")
    assert cache.list_names("tmp") == []


def test_sixteen_importers_make_one_download_and_see_who_holds_the_lock(tmp_path, proxy):
    cache = ImageCacheHarness(tmp_path)
    proxy.transfer_enabled.clear()
    importers = [cache.start_cli("import", proxy.shell) for _ in range(16)]
    wait_while_running(importers[0], proxy.stalled.is_set)
    holder = cache.read_lock_holder()
    assert cache.run_json("list")[0]["state"] == "importing"
    # Each importer prints a line once it has found the image missing.
    first_lines = [importer.stderr.readline() for importer in importers]
    proxy.transfer_enabled.set()
    outputs = [importer.communicate() for importer in importers]

    assert [importer.returncode for importer in importers] == [0] * 16, outputs
    assert len({out for out, _ in outputs}) == proxy.layers_sent == len(cache.list_names("entries")) == 1
    output = "".join(first_lines + [err for _, err in outputs])
    assert f"waiting for {holder['who']}: " in output


def test_an_import_outlives_its_client_process(cache, proxy):
    proxy.transfer_enabled.clear()
    client = cache.start_cli("import", proxy.shell)
    wait_while_running(client, proxy.stalled.is_set)
    client.kill()
    client.communicate()
    proxy.transfer_enabled.set()

    wait_until(lambda: cache.find_cached(build_image_plan(main=proxy.shell)).images)
    assert proxy.layers_sent == 1


@pytest.mark.parametrize("stage", ["downloading", "validating", "inspecting"])
def test_kill_9(cache, proxy, stage):
    reached = cache.directory / "reached"
    stop = f"{{ touch {reached}; sleep 600; }}"
    if stage == "downloading":
        proxy.transfer_enabled.clear()
    elif stage == "validating":
        cache.install_shim("unsquashfs", f'[[ " $* " = *" -l "* ]] && {stop}; real "$@"')
    else:
        for program in ("apptainer", "enroot"):
            cache.install_shim(program, f'[[ $* = *inspect_script* ]] && {stop}; real "$@"')
    client = cache.start_cli("import", proxy.shell)
    wait_while_running(client, lambda: proxy.stalled.is_set() or reached.exists())

    os.killpg(get_importer_pid(cache), signal.SIGKILL)

    assert "the importing process was killed" in client.communicate()[1]
    assert len(cache.list_names("entries")) == (stage == "inspecting")
    proxy.transfer_enabled.set()
    assert_recovers(cache, proxy)


@pytest.mark.parametrize(("status", "transient"), [(401, False), (404, False), (429, True)])
def test_a_registry_that_refuses_the_manifest_or_a_layer(cache, proxy, status, transient):
    for attribute in ("status", "layer_status"):
        setattr(proxy, attribute, status)
        with pytest.raises(ImageError, match=f"(?i){status}|too many|unauthorized") as error_info:
            cache.prepare_image(proxy.shell)
        assert error_info.value.transient == transient, error_info.value
        assert cache.list_names("entries") == cache.list_names("tmp") == []
        setattr(proxy, attribute, None)


def test_a_tool_that_exits_with_0_and_a_truncated_file(cache, proxy):
    truncate_script = 'real "$@" && for file in "$@"; do [[ $file = */image.s* ]] && truncate -s 1M "$file"; done; true'
    for program in ("apptainer", "enroot"):
        cache.install_shim(program, truncate_script)
    with pytest.raises(ImageError, match="is truncated"):
        cache.prepare_image(proxy.shell)
    assert cache.list_names("entries") == []
    assert_recovers(cache, proxy)


def test_a_cached_image_that_is_truncated_or_corrupted_is_imported_again(cache, proxy):
    path = Path(cache.prepare_image(proxy.shell).path)
    os.truncate(path, path.stat().st_size // 2)
    assert cache.run_json("list")[0]["state"] == "damaged"
    assert_recovers(cache, proxy)

    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 3)
        file.write(b"rot")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.run_json("verify", status=1)[0]["result"] == "damaged"
    assert_recovers(cache, proxy)
    assert cache.run_json("verify", proxy.shell)[0]["result"] == "ok"


def test_a_full_disk(cache, proxy):
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    cache.root.mkdir()
    import_command = shlex.join(cache.build_argv("import", proxy.shell))
    script = f"""mount -t tmpfs -o size=1m none {cache.root} && ! {import_command} &&
        find {cache.root} -path '*/entries/*' -o -path '*/tmp/*' -printf 'left: %P\\n'"""
    result = subprocess.run([*private, "sh", "-c", script], env=cache.env, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "no space left" in result.stderr.lower()
    assert "images prune" in result.stderr
    assert not re.search(r"left: (entries|tmp)/", result.stdout)


def test_without_working_locks_the_first_to_finish_wins(tmp_path, monkeypatch):
    store, key = CacheStore(tmp_path), "x86_64-1"

    def publish_image(workspace, content):
        (workspace / IMAGE_FILE).write_text(content)
        status = (workspace / IMAGE_FILE).stat()
        record = ImageRecord(
            name="n", digest="d", architecture="a", size=status.st_size, modified_at=int(status.st_mtime)
        )
        store.publish_entry(key, workspace, record)

    monkeypatch.setattr("socket.gethostname", lambda: "n01")
    with store.open_workspace(key) as slow:
        monkeypatch.setattr("socket.gethostname", lambda: "n02")
        with store.open_workspace(key) as fast:
            publish_image(fast, "first")
        publish_image(slow, "the second")

    assert store.get_image_file(key, store.find_valid_record(key)).read_text() == "first"
    assert store.list_directory("tmp") == []


def test_a_shell_launchers_flock_is_honoured(tmp_path):
    lock = EntryLock(CacheStore(tmp_path), "key")
    lock.path.parent.mkdir()
    argv = ["flock", lock.path, sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        seen = []

        def on_wait(holder):
            if not seen:
                launcher.communicate(b"\n")
            seen.append(holder.process)

        with lock.acquire(on_wait):
            assert seen == ["another program"]
