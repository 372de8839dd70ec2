"""Real vLLM on the CPU, with SmolLM2. Opt-in, since it needs a second environment of several gigabytes."""

import httpx
import pytest

from tests.engines.recording import assert_recording_matches, get_worker_url
from tests.support.engines import build_args_layer, submit_on_engine, wait_for_endpoint, wait_for_job
from tests.support.jobs import replace_benchmark
from tests.support.recorded_replies import MODEL_NAME

pytestmark = pytest.mark.opt_in


def test_the_shipped_recipe_is_measured_flushed_and_reused(vllm_lab, tmp_path):
    layer = {"benchmark": {"concurrencies": [2]}}
    jobs = [submit_on_engine(vllm_lab, tmp_path, layer, tiny_model=False) for _ in range(2)]

    first, second = map(wait_for_job, jobs)

    assert (first["state"], second["state"]) == ("succeeded", "succeeded"), (first["cause"], second["cause"])
    assert second["attempts"][0]["reused"]
    for status in (first, second):
        [point] = status["points"]
        assert (point["verdict"], point["metrics"]["cached_share"]) == ("valid", 0)


@pytest.mark.parametrize(("frontend", "worker_program"), [("dynamo", "dynamo.vllm"), ("vllm", "vllm")])
def test_a_deployment_serves_as_recorded_until_it_is_cancelled(vllm_lab, tmp_path, frontend, worker_program):
    layers = (replace_benchmark({"type": "manual"}), build_args_layer({"served-model-name": MODEL_NAME}, roles=["agg"]))
    job = submit_on_engine(vllm_lab, tmp_path, *layers, {"frontend": {"type": frontend}}, tiny_model=False)
    url = wait_for_endpoint(job)

    body = {"model": MODEL_NAME, "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False).json()
    assert "Paris" in reply["choices"][0]["text"]
    assert_recording_matches(worker_program, get_worker_url(job, "agg-0"))

    vllm_lab.run_cli("cancel", job.id)
    assert job.wait_for_end()["state"] == "cancelled"
