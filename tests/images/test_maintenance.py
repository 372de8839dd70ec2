import asyncio
import os
import shutil
import socket
import time
from pathlib import Path

import pytest

from orchestrator.host.local import LocalHost
from orchestrator.images import maintenance
from orchestrator.images.pins import pin_images, unpin_images
from orchestrator.images.remote_call import build_cache_settings
from orchestrator.images.store import CacheStore
from tests.support.image_cache import ImageCacheHarness, build_image_plan
from tests.support.images import build_layer, build_shell_layer


@pytest.fixture
def cache(tmp_path):
    return ImageCacheHarness(tmp_path)


def prune_cache(cache, **options):
    results = maintenance.prune_entries(
        maintenance.MaintenanceRequest(settings=build_cache_settings(cache.cluster), **options), {}
    )
    return {verdict.image.digest: verdict.result for verdict in results}


def test_prune_keeps_the_images_that_queued_and_running_jobs_need(cache, proxy, registry):
    name = f"{proxy.address}/test/pruned:latest"
    digests = []
    for build, job in (("unused", None), ("running", "job-1"), ("current", None)):
        registry.push_image("test/pruned:latest", [build_shell_layer(), build_layer({"build": build})])
        digests.append(cache.prepare_image(name, job=job).digest)
    unused, running, current = digests
    asyncio.run(pin_images("job-2", build_image_plan(main=f"docker://{name}"), cache.cluster, host=LocalHost()))

    assert prune_cache(cache, dry_run=True) == {unused: "would remove", running: "kept", current: "kept"}
    assert prune_cache(cache) == {unused: "removed", running: "kept", current: "kept"}
    assert "needed by job-1" in cache.run_cli("prune", running[7:19], status=1).stdout

    asyncio.run(unpin_images("job-1", cache.cluster, host=LocalHost()))
    assert prune_cache(cache) == {running: "removed", current: "kept"}
    asyncio.run(unpin_images("job-2", cache.cluster, host=LocalHost()))
    assert prune_cache(cache) == {current: "removed"}
    assert cache.list_names("entries") == cache.list_names("tmp") == []


def test_by_default_only_old_images_and_leftovers_are_removed(cache, proxy):
    entry = Path(cache.prepare_image(proxy.shell).path).parent
    expired_times = (time.time() - 31 * 86400,) * 2
    dead, live = (cache.root / f"tmp/{entry.name}@n07@0000000{index}" for index in range(2))
    old_run, new_run = (cache.root / f"runs/{entry.name}.0000000{index}" for index in range(2))
    for leftover in (dead, live, old_run, new_run):
        leftover.mkdir()
        (leftover / "work.json").touch()
    for path in (dead, old_run, entry):
        os.utime(path, expired_times)
    cache.prepare_image(proxy.shell)

    def get_results(*options):
        return {row["name"]: row["result"] for row in cache.run_json("prune", *options)}

    before = sorted(cache.root.rglob("*"))
    assert get_results("--dry-run") == {proxy.shell: "kept", str(dead): "would remove", str(old_run): "would remove"}
    assert sorted(cache.root.rglob("*")) == before
    assert get_results() == {proxy.shell: "kept", str(dead): "removed", str(old_run): "removed"}
    assert (cache.list_names("tmp"), cache.list_names("runs")) == ([live.name], [new_run.name])
    os.utime(entry, expired_times)
    assert [image["result"] for image in cache.run_json("prune")] == ["removed"]
    assert "is not in the image cache" in cache.run_cli("prune", proxy.shell, status=1).stderr


def test_a_job_that_arrives_during_a_prune_keeps_its_image(cache, proxy, monkeypatch):
    image = cache.prepare_image(proxy.shell)
    withdraw = CacheStore.withdraw_entry

    def pin_then_withdraw(store, key):
        cache.prepare_image(proxy.shell, job="late")
        return withdraw(store, key)

    monkeypatch.setattr(CacheStore, "withdraw_entry", pin_then_withdraw)
    assert prune_cache(cache) == {image.digest: "kept"}
    assert Path(image.path).exists()


def test_nothing_that_the_cache_did_not_create_is_listed_or_removed(cache, proxy):
    entry = Path(cache.prepare_image(proxy.shell).path).parent
    other_key = f"x86_64-{'a' * 32}"
    names = (
        "entries/thesis/image.sqsh",
        "entries/notes.txt",
        f"entries/{other_key}/image.sqsh",
        f"entries/{entry.name}/notes.txt",
        "runs/experiment-1/work.json",
        f"runs/{other_key}.01234567/results.csv",
        f"tmp/backup@{socket.gethostname()}@01234567/data",
        "tmp/scratch/data",
    )
    files = [cache.root / name for name in names]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
        os.utime(file.parent, (1, 1))
    shutil.copytree(entry, cache.root / "entries/my-copy")
    before = sorted(cache.root.rglob("*"))

    assert [row["key"] for row in cache.run_json("list")] == [entry.name]
    (verdict,) = cache.run_json("prune", "--all")
    assert (verdict["result"], verdict["reason"]) == ("kept", f"slurmserve did not create {entry}/notes.txt")
    assert sorted(cache.root.rglob("*")) == before

    (entry / "record.json").write_text("{")
    assert [row["state"] for row in cache.run_json("list")] == ["damaged"]
    assert Path(cache.prepare_image(proxy.shell).path).parent == entry and proxy.layers_sent == 2
    assert [file.read_text() for file in files] == ["mine"] * len(files)


def test_an_entry_is_kept_for_a_job_that_names_its_file(cache, proxy):
    image = cache.prepare_image(proxy.shell)
    cache.prepare_image(image.path, job="job-1")
    assert set(prune_cache(cache).values()) == {"kept"}
