"""Jobs that follow each other on real SGLang workers under Dynamo, with prefix caching on."""

import json
from pathlib import Path

import pytest

from tests.support.engines import build_args_layer, submit_on_engine, wait_for_job


def read_event_messages(status, kind):
    lines = Path(status["attempts"][0]["directory"], "events.jsonl").read_text().splitlines()
    return [event["message"] for event in map(json.loads, lines) if event["kind"] == kind]


def test_the_workers_are_flushed_and_only_the_frontend_restarts(sglang_lab, tmp_path):
    layers = (
        build_args_layer({"disable-radix-cache": None}, roles=["prefill"]),
        {"frontend": {"args": {"router-mode": "kv"}}, "roles": {"prefill": {"kv_events": True}}},
        {"benchmark": {"isl": 256, "concurrencies": [2]}},
    )
    jobs = [submit_on_engine(sglang_lab, tmp_path, *layers) for _ in range(2)]

    first, second = map(wait_for_job, jobs)

    assert (first["state"], second["state"]) == ("succeeded", "succeeded"), (first["cause"], second["cause"])
    assert second["attempts"][0]["reused"], read_event_messages(second, "restart")
    started = {message.split()[0] for message in read_event_messages(second, "step_started")}
    assert "frontend-0" in started and not started & {"prefill-0", "decode-0", "etcd"}
    [fresh], [reused] = first["points"], second["points"]
    assert (fresh["verdict"], reused["verdict"]) == ("valid", "valid")
    # Both jobs send the same prompts, which share only their chat template.
    assert reused["metrics"]["cached_share"] == pytest.approx(fresh["metrics"]["cached_share"], abs=0.02)
