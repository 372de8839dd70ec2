"""A job whose GPU exporter has an image of its own."""

import os

from tests.support.images import build_plugstack
from tests.support.jobs import replace_benchmark, submit_recipe


def test_an_exporters_missing_image_fails_the_job_only_if_power_is_required(
    cache, registry, make_lab, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{cache.keys['path'][-1]}")
    lab = make_lab(1, plugstack=build_plugstack(cache.cluster.runtime, tmp_path))
    service = {"name": "video", "nodes": 1, "command": ["sleep", "infinity"]}
    layers = (
        {"roles": None, "engine": None, "frontend": {"type": "none"}, "services": [service]},
        replace_benchmark({"type": "custom", "command": "true"}),
    )
    exporter = {"container_image": f"{registry.address}/test/absent:1"}

    def run_job(*, required):
        telemetry = {"telemetry": {"enabled": True, "required": required, "dcgm_exporter": exporter}}
        cluster = cache.write_lab_profile(lab)
        return submit_recipe(lab, tmp_path, *layers, telemetry, cluster=cluster, env=cache.runtime_env).wait_for_end()

    optional, required = run_job(required=False), run_job(required=True)

    assert optional["state"] == "succeeded", optional["cause"]
    assert "runs without dcgm-exporter" in " ".join(optional["warnings"])
    assert required["state"] == "failed" and "test/absent" in str(required["cause"])
