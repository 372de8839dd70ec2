"""A new vendor needs only a class and an entry in the registry."""

import shutil
from types import SimpleNamespace
from typing import ClassVar

import pytest

from orchestrator.gpu.registry import GPU_VENDORS, detect_gpu_vendor, find_gpu_model, find_vendor_by_mask
from orchestrator.gpu.vendor import GpuDevice, GpuModel
from orchestrator.supervisor.agent.node_agent import NodeAgent


class ToyVendor:
    name = "toy"
    model_pattern = "^toy"
    state_dump_argv = ("toy-smi", "state")
    visible_devices_variable = "TOY_VISIBLE_DEVICES"
    models: ClassVar = {"t1": GpuModel(16, 64)}

    def list_devices(self, run_tool):
        used_mib = int(run_tool(["toy-smi", "512"])[1])
        return [GpuDevice(index=0, used_mib=used_mib, processes=[], has_coherent_memory=False)]

    def is_present(self):
        return shutil.which("toy-smi") is not None

    def open_sensors(self):
        return SimpleNamespace(read_gpus=lambda: {"0": {"power_w": 75}})


@pytest.fixture
def toy_vendor(monkeypatch, tmp_path):
    monkeypatch.setitem(GPU_VENDORS, "toy", ToyVendor())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    return GPU_VENDORS["toy"]


def test_the_agent_queries_the_vendor_whose_tool_is_installed(toy_vendor, tmp_path):
    agent = NodeAgent("tag", str(tmp_path / "scratch"), [])
    assert (detect_gpu_vendor(), agent.read_gpu_power()) == (None, {})
    assert agent.collect_facts(with_gpus=True, paths=[], disks=[])["gpus"] is None

    (tmp_path / "toy-smi").write_text('#!/bin/sh\necho "$1"\n')
    (tmp_path / "toy-smi").chmod(0o755)

    assert agent.describe_node(None, "127.0.0.1")["gpu_vendor"] == "toy"
    assert agent.collect_facts(with_gpus=True, paths=[], disks=[])["gpus"][0]["used_mib"] == 512
    assert agent.read_gpu_power() == {"0": {"power_w": 75}}
    assert agent.dump_step_stacks("decode-0") == "== GPUs\nstate\n"


def test_lookups_cover_every_vendor(toy_vendor):
    assert find_vendor_by_mask("TOY_VISIBLE_DEVICES") is toy_vendor
    assert find_vendor_by_mask("OTHER_VISIBLE_DEVICES") is None
    assert find_gpu_model("toy_t1-pcie") == GpuModel(16, 64)
    assert find_gpu_model("NVIDIA_GB200").memory_gib == 185
    assert find_gpu_model("amd_instinct_mi355x_oam").memory_gib == 288
    assert find_gpu_model("unknown") is None
