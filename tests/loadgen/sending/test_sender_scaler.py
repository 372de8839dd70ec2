"""The number of sender processes follows their CPU load. No test here depends on the speed of the host."""

import asyncio
import os

import pytest
import uvloop

from orchestrator.loadgen.load_generator import open_load_generator
from orchestrator.loadgen.sending import sender_scaler
from orchestrator.loadgen.sending.sender_scaler import SenderScaler
from orchestrator.model.load import LoadSpec


def set_core_count(monkeypatch, core_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(core_count)))


def simulate_point(scaler, concurrency, required_cores):
    """Return the process count of each attempt at a point whose chunks need `required_cores` in all."""
    counts = []
    while True:
        counts.append(count := scaler.get_process_count(concurrency))
        cpu_s = min(1.0, required_cores / count)
        if not scaler.record_load(concurrency=concurrency, process_count=count, cpu_s=cpu_s, elapsed_s=1.0):
            return counts


@pytest.mark.parametrize(
    ("core_count", "concurrency", "required_cores", "expected"),
    [
        (200, 256, 0.2, [1]),
        (200, 256, 0.7, [1]),
        (200, 256, 2, [1, 3]),
        (200, 256, 30, [1, 3, 8, 20, 50]),
        (200, 20000, 5, [32]),
        (200, 2, 30, [1, 2]),
        (2, 256, 30, [1, 2]),
        (1, 256, 30, [1]),
    ],
)
def test_senders_are_added_until_none_is_saturated(monkeypatch, core_count, concurrency, required_cores, expected):
    set_core_count(monkeypatch, core_count)
    assert simulate_point(SenderScaler(), concurrency, required_cores) == expected


def test_a_sweep_that_doubles_its_load_restarts_no_point(monkeypatch):
    set_core_count(monkeypatch, 200)
    scaler = SenderScaler()
    attempts = [simulate_point(scaler, concurrency, concurrency / 45) for concurrency in (8, 16, 32, 64, 128, 256)]
    assert attempts == [[1], [1], [1], [2], [4], [8]]


def test_the_opening_burst_adds_no_sender(monkeypatch):
    set_core_count(monkeypatch, 200)
    scaler = SenderScaler()
    assert not scaler.record_load(concurrency=256, process_count=1, cpu_s=0.1, elapsed_s=0.1)
    assert scaler.get_process_count(256) == 1


def test_a_saturated_pass_is_restarted_with_the_same_concurrency(monkeypatch, server, tokenizer_dir, tmp_path):
    set_core_count(monkeypatch, 3)
    # Any CPU time counts as saturation.
    for name, value in {"_MIN_SAMPLE_S": 0, "_SATURATED_CPU_SHARE": 0, "_TARGET_CPU_SHARE": 1e-9}.items():
        monkeypatch.setattr(sender_scaler, name, value)
    load = LoadSpec(tokenizer=str(tokenizer_dir), isl=64, osl=2, concurrency=4, requests=40, warmup_requests=0)
    server.gate = 5

    def open_gate(progress, total):
        """The server answers only after the pool has handled the message that shows all 4 streams open."""
        if server.gate and server.peak_open == 4:
            asyncio.get_running_loop().call_soon(server.open_gate)

    async def measure_load():
        async with open_load_generator(server.url, "m", cache_directory=tmp_path) as generator:
            await generator.warm_up(load, lambda progress, total: None)
            return await generator.summarize_pass(await generator.measure_load(load, open_gate), None)

    summary = uvloop.run(measure_load())
    assert (summary.metrics["client_processes"], summary.metrics["completed"]) == (3, 40)
    assert (summary.discarded_count, len(server.requests), server.peak_open) == (4, 1 + 4 + 40, 4)
    assert "restarted with more processes after 4 requests" in summary.notes[0]
    assert len({each.body["prompt"] for each in server.requests}) == len(server.requests)
