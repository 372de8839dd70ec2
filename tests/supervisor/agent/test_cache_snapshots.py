import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.supervisor.agent.bring_up import cache_snapshots
from orchestrator.supervisor.agent.bring_up.cache_snapshots import WorkingCopy


@pytest.fixture
def restore_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_snapshots, "_MIN_FREE_BYTES", 0)
    numbers = itertools.count()

    def restore_snapshot(name="model-agg-flags", *, is_cold=False):
        copy = WorkingCopy(str(tmp_path / f"node-{next(numbers)}"), str(tmp_path / "store"), name)
        return copy, copy.restore_snapshot(is_cold=is_cold)

    return restore_snapshot


def publish_files(copy, files):
    for name, text in files.items():
        (copy.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (copy.directory / name).write_text(text)
    return copy.publish_snapshot({}, [])


def read_files(copy):
    return {str(p.relative_to(copy.directory)): p.read_text() for p in copy.directory.rglob("*") if p.is_file()}


def test_files_keep_their_mode_and_mtime_and_node_facts_are_dropped(restore_copy):
    first, status = restore_copy()
    assert status == {"state": "cold"}
    kernel = first.directory / "kernel.so"
    kernel.write_text("code")
    kernel.chmod(0o755)
    os.utime(kernel, ns=(0, 1_700_000_000_123_456_789))
    (first.directory / "link").symlink_to(sys.executable)
    assert publish_files(first, {"build/lock": "", "vllm/gpu_p2p_access_cache_for_0,1.json": "{}"}) == 1

    second, status = restore_copy()

    assert (status["state"], read_files(second)) == ("warm", {"kernel.so": "code"})
    restored = (second.directory / "kernel.so").stat()
    assert (restored.st_mode & 0o777, restored.st_mtime_ns) == (0o755, 1_700_000_000_123_456_789)
    assert second.publish_snapshot({}, []) == 0


def test_the_most_similar_snapshot_is_restored(restore_copy):
    for name in ("llama-decode-a", "llama-prefill-a", "qwen-decode-a"):
        publish_files(restore_copy(name, is_cold=True)[0], {"kernel": name})

    assert restore_copy("llama-decode-b")[1]["snapshot"] == "llama-decode-a"
    assert restore_copy("qwen-prefill-a")[1]["snapshot"] == "qwen-decode-a"


def test_concurrent_jobs_only_ever_see_one_whole_snapshot(restore_copy):
    def run_job(index):
        copy, status = restore_copy()
        assert "reason" not in status
        assert len(set(read_files(copy).values())) <= 1
        publish_files(copy, {f"kernel-{number}": str(index) * 10_000 for number in range(10)})
        return status["state"]

    with ThreadPoolExecutor(4) as pool:
        assert "warm" in list(pool.map(run_job, range(24)))


def test_a_job_that_is_killed_while_publishing_leaves_the_earlier_snapshot(restore_copy, tmp_path):
    publish_files(restore_copy()[0], {"kernel": "earlier"})
    killed, _ = restore_copy()
    (killed.directory / "kernel").write_text("later")
    script = """
import os, sys, zipfile
from orchestrator.supervisor.agent.bring_up.cache_snapshots import WorkingCopy
zipfile.ZipFile.close = lambda _: os.kill(os.getpid(), 9)
WorkingCopy(*sys.argv[1:]).publish_snapshot({}, [])
"""
    result = subprocess.run([sys.executable, "-c", script, killed.directory, tmp_path / "store", "model-agg-flags"])

    assert result.returncode == -signal.SIGKILL
    assert read_files(restore_copy()[0]) == {"kernel": "earlier"}


def test_a_damaged_snapshot_gives_an_empty_cache_and_is_replaced(restore_copy, tmp_path):
    publish_files(restore_copy()[0], {"a": "intact", "b": "machine code"})
    [snapshot] = (tmp_path / "store").iterdir()
    snapshot.write_bytes(snapshot.read_bytes().replace(b"machine code", b"machine cod3"))

    copy, status = restore_copy()

    assert (status["state"], read_files(copy)) == ("cold", {})
    assert "CRC" in status["reason"]
    publish_files(copy, {"b": "machine code"})
    assert restore_copy()[1]["state"] == "warm"


def test_the_least_recently_used_snapshots_are_evicted(restore_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_snapshots, "_MAX_STORE_BYTES", 25_000)
    for name in ("used", "unused"):
        publish_files(restore_copy(name, is_cold=True)[0], {"kernel": "x" * 10_000})
        os.utime(tmp_path / f"store/{name}.zip", (1, 1))
    restore_copy("used")

    publish_files(restore_copy("new", is_cold=True)[0], {"kernel": "x" * 10_000})

    assert {path.stem for path in (tmp_path / "store").iterdir()} == {"used", "new"}
