"""The recordings that need no engine, and the comparison itself."""

import json

import pytest

from tests.engines.recording import assert_recording_matches, find_differences, get_worker_url
from tests.support.engines import wait_for_endpoint
from tests.support.jobs import replace_benchmark, submit_recipe
from tests.support.recorded_replies import MODEL_NAME, find_reply, get_recording_path


def test_dynamos_mocker_answers_as_recorded(lab, tmp_path, tokenizer_dir):
    job = submit_recipe(lab, tmp_path, replace_benchmark({"type": "manual"}), {"model": {"path": str(tokenizer_dir)}})
    try:
        wait_for_endpoint(job)
        assert_recording_matches("dynamo.mocker", get_worker_url(job, "decode-0"))
    finally:
        lab.run_cli("cancel", job.id)
        job.wait_for_end()


@pytest.mark.parametrize(
    ("route", "changes"),
    [
        ("POST /flush_cache", {"status": 404}),
        ("GET /v1/models", {"body": {"data": [{"name": MODEL_NAME}]}}),
        ("GET /metrics", {"body": ["# TYPE sglang:renamed gauge"]}),
    ],
)
def test_a_changed_status_field_or_metric_is_a_difference(route, changes):
    recorded = json.loads(get_recording_path("sglang.launch_server").read_text())

    [difference] = find_differences(recorded, recorded | {route: recorded[route] | changes})

    assert difference.startswith(route)


def test_a_route_of_another_server_gets_a_404():
    assert find_reply("sglang.launch_server", "POST", "/flush_cache", "m")[0] == 200
    assert find_reply("dynamo.sglang", "POST", "/flush_cache", "m")[0] == 404
    assert find_reply("sglang.launch_server", "POST", "/unrecorded", "m")[0] == 404
