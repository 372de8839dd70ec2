import json
import mmap
import os
import subprocess
import sys
import threading

import numpy
import pytest
from safetensors.numpy import save_file

from orchestrator.model.bring_up import WeightSource
from orchestrator.model.codec import to_builtins
from orchestrator.supervisor.agent.bring_up import page_cache
from orchestrator.supervisor.agent.bring_up.checkpoint_ranges import iterate_checkpoint_ranges
from orchestrator.supervisor.agent.bring_up.weight_reader import WeightReader

SHARD_BYTES = 2 << 20
GIB = 1 << 30


def build_source(directory, **fields):
    return to_builtins(WeightSource(directory=str(directory), file_patterns=("*.safetensors", "*.bin"), **fields))


def write_evicted_file(path):
    with path.open("wb") as file:
        file.write(os.urandom(SHARD_BYTES))
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if count_resident_bytes(path):
        pytest.skip("the temporary directory is in memory")


def count_resident_bytes(path):
    with path.open("rb") as file:
        return page_cache.count_resident_bytes(file.fileno(), 0, path.stat().st_size)


def list_resident_names(directory):
    return {path.name for path in directory.iterdir() if path.suffix != ".json" and count_resident_bytes(path)}


def run_reader(*sources, thread_count=4, reserved_bytes=0):
    reader = WeightReader(sources, reserved_bytes, thread_count)
    reader.run()
    return reader.get_status()


@pytest.fixture
def checkpoint(tmp_path):
    shards = ["model-10.safetensors", "model-2.safetensors", "model-1.safetensors"]
    for name in (*shards, "consolidated.safetensors", "pytorch_model.bin"):
        write_evicted_file(tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in shards}}))
    return tmp_path


def test_only_indexed_shards_are_read_and_resident_ones_are_skipped(checkpoint):
    first = run_reader(build_source(checkpoint))
    second = run_reader(build_source(checkpoint))

    assert list_resident_names(checkpoint) == {f"model-{number}.safetensors" for number in (1, 2, 10)}
    assert (first["state"], first["resident_bytes"], first["read_bytes"]) == ("complete", 0, 3 * SHARD_BYTES)
    assert (second["state"], second["resident_bytes"], second["read_bytes"]) == ("complete", 3 * SHARD_BYTES, 0)


def test_the_memory_that_pools_leave_goes_to_the_shards_that_load_first(checkpoint, monkeypatch):
    monkeypatch.setattr(page_cache, "measure_cacheable_bytes", lambda: GIB)

    status = run_reader(build_source(checkpoint), reserved_bytes=GIB - 2 * SHARD_BYTES - 1)

    assert status["state"] == "memory_limit"
    assert list_resident_names(checkpoint) == {"model-1.safetensors", "model-2.safetensors"}


def test_a_stopped_reader_reads_nothing(checkpoint):
    reader = WeightReader([build_source(checkpoint)], 0, 4)
    reader.stop()
    reader.run()

    assert reader.get_status()["state"] == "stopped"
    assert not list_resident_names(checkpoint)


def test_a_damaged_index_is_reported_and_not_raised(checkpoint):
    (checkpoint / "model.safetensors.index.json").write_text("{")

    status = run_reader(build_source(checkpoint))

    assert status["state"] == "failed"
    assert "JSONDecodeError" in status["error"]


def test_reading_ends_on_a_filesystem_that_caches_nothing(tmp_path, monkeypatch):
    for index in range(8):
        (tmp_path / f"{index}.safetensors").write_bytes(bytes(mmap.PAGESIZE))
    monkeypatch.setattr(page_cache, "count_resident_bytes", lambda *_: 0)

    status = run_reader(build_source(tmp_path), thread_count=1)

    assert status["state"] == "not_cached"
    assert status["read_bytes"] < status["total_bytes"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to read a file as another user")
def test_residency_of_another_users_file_is_unknown(checkpoint):
    script = """
import os, sys
from orchestrator.supervisor.agent.bring_up.page_cache import count_resident_bytes
descriptor = os.open(sys.argv[1], os.O_RDONLY)
os.setuid(65534)
print(count_resident_bytes(descriptor, 0, 4096))
"""
    result = subprocess.run([sys.executable, "-c", script, checkpoint / "model-1.safetensors"], capture_output=True)

    assert result.stdout == b"None\n", result.stderr


@pytest.mark.parametrize(("partition_by", "expected"), [("experts", {0, 3, 4, 7, 8}), ("layers", {0, 5, 6, 7, 8})])
def test_a_node_reads_only_its_partition(tmp_path, partition_by, expected):
    names = ["model.embed", *(f"model.layers.{layer}.experts.{expert}.w" for layer in (0, 1) for expert in range(4))]
    path = tmp_path / "model.safetensors"
    save_file({name: numpy.full(64, 200 + index, numpy.uint8) for index, name in enumerate(names)}, path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, path.name)}))

    ranges = iterate_checkpoint_ranges(
        build_source(tmp_path, partition_by=partition_by, partition_index=1, partition_count=2)
    )

    data = b"".join(path.read_bytes()[start:end] for _, start, end in ranges)
    assert {index for index in range(len(names)) if bytes([200 + index]) * 64 in data} == expected


def write_system_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def format_meminfo(prefix, gib_by_key):
    return "".join(f"{prefix}{key}:   {gib << 20} kB\n" for key, gib in gib_by_key.items())


def test_gpu_numa_nodes_and_cgroup_limits_do_not_count_as_memory(tmp_path):
    host = {"MemTotal": 100, "MemFree": 50, "Active(file)": 10, "Inactive(file)": 20}
    write_system_files(
        tmp_path,
        {
            "sys/devices/system/node/has_cpu": "0-1\n",
            "sys/devices/system/node/has_memory": "0-2,10\n",
            **{f"sys/devices/system/node/node{n}/meminfo": format_meminfo(f"Node {n} ", host) for n in (0, 1, 2, 10)},
            "proc/self/cgroup": "0::/job_1/step_0\n",
            "sys/fs/cgroup/job_1/step_0/memory.max": "max\n",
        },
    )
    assert page_cache.find_host_numa_nodes(tmp_path) == {0, 1}
    assert page_cache.measure_cacheable_bytes(tmp_path) == (160 - 20) * GIB

    limit = {"memory.max": f"{50 * GIB}\n", "memory.stat": f"anon {10 * GIB}\nfile {30 * GIB}\nshmem {5 * GIB}\n"}
    write_system_files(tmp_path / "sys/fs/cgroup/job_1", limit)
    assert page_cache.measure_cacheable_bytes(tmp_path) == (50 - 15 - 5) * GIB


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="the kernel has no NUMA support")
def test_the_memory_policy_applies_to_the_calling_thread_alone():
    def read_policies():
        with open("/proc/thread-self/numa_maps") as file:
            return {line.split()[1] for line in file}

    def bind_memory():
        page_cache.bind_thread_memory({0})
        bound.update(read_policies())

    bound = set()
    thread = threading.Thread(target=bind_memory)
    thread.start()
    thread.join()

    assert "bind:0" in bound
    assert "bind:0" not in read_policies()


def test_nothing_is_read_if_the_page_cache_cannot_be_kept_off_the_gpus(checkpoint, monkeypatch):
    monkeypatch.setattr(page_cache, "find_host_numa_nodes", lambda: {1000})

    assert "set_mempolicy failed" in run_reader(build_source(checkpoint))["error"]
    assert not list_resident_names(checkpoint)
