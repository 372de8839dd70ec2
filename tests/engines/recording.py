"""Records what a real server answers on each route, and compares it with the stand-ins' recording."""

import json
import os
import re

import httpx

from tests.support.jobs import read_process_env
from tests.support.recorded_replies import MODEL_NAME, get_recording_path

_COMPLETION = {"model": MODEL_NAME, "prompt": "one two three", "max_tokens": 2, "ignore_eos": True}
_CHAT = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
# Every server gets every request, so the recording also shows which routes a server lacks.
# The completion comes before /metrics, since some metrics appear with the first request.
REQUEST_BODIES = {
    "POST /v1/completions": _COMPLETION,
    "POST /v1/chat/completions": _CHAT,
    "POST /tokenize": _COMPLETION,
    "GET /health": None,
    "GET /health?instances=true": None,
    "GET /live": None,
    "GET /metrics": None,
    "GET /prometheus/metrics": None,
    "GET /v1/models": None,
    f"GET /v1/models/{MODEL_NAME}/ready": None,
    "GET /server_info": None,
    "GET /model_info": None,
    "GET /get_server_info": None,
    "GET /get_model_info": None,
    "POST /flush_cache": {},
    "POST /reset_prefix_cache": {},
    "POST /slow_down": {"forward_sleep_time": None},
    "POST /engine/flush_cache": {},
    "POST /engine/call_tokenizer_manager": {"method": "flush_cache"},
    "GET /no-such-route": None,
}
# SGLang's /server_info lists each of its hundreds of flags.
_MAX_KEY_COUNT = 100
_KEPT_SERVER_INFO_KEYS = ("model_path", "served_model_name", "disaggregation_mode", "tp_size", "dp_size", "version")


def record_replies(url):
    replies = {}
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        for route, body in REQUEST_BODIES.items():
            response = client.request(*route.split(), json=body)
            content_type = response.headers.get("content-type", "").partition(";")[0]
            replies[route] = {
                "status": response.status_code,
                "content_type": content_type,
                "body": _summarize_body(route, content_type, response.text),
            }
    return replies


def _summarize_body(route, content_type, text):
    """Drop what belongs to one run: the samples of metrics, and absolute paths."""
    if route.endswith("/metrics") and "# TYPE" in text:
        return sorted(set(re.findall(r"^# TYPE .*", text, re.MULTILINE)))
    if content_type != "application/json" or not text:
        return text
    body = json.loads(re.sub(r'"/[^"]*/([^"/]+)"', r'"/models/\1"', text))
    if isinstance(body, dict) and len(body) > _MAX_KEY_COUNT:
        return {key: body[key] for key in _KEPT_SERVER_INFO_KEYS}
    return body


def _list_fields(value, prefix=""):
    """Return the paths of a JSON value's keys, and the lines of a metrics page."""
    if isinstance(value, dict):
        paths = {f"{prefix}.{key}": item for key, item in value.items()}
        return set(paths).union(*(_list_fields(item, path) for path, item in paths.items()))
    if isinstance(value, list):
        return set().union(*(_list_fields(item, f"{prefix}[]") for item in value))
    return {value} if isinstance(value, str) and value.startswith("# TYPE") else set()


def find_differences(recorded, actual):
    """Return a line for each route whose status or content type differs, or that lacks a recorded field."""
    differences = [f"{route} is in only one of the two" for route in recorded.keys() ^ actual.keys()]
    for route in recorded.keys() & actual.keys():
        expected, found = recorded[route], actual[route]
        differences += [
            f"{route}: {key} is {found[key]!r}, not {expected[key]!r}"
            for key in ("status", "content_type")
            if found[key] != expected[key]
        ]
        if missing := _list_fields(expected["body"]) - _list_fields(found["body"]):
            differences.append(f"{route}: the body lacks {sorted(missing)}")
    return sorted(differences)


def assert_recording_matches(program, url):
    """With SLURMSERVE_TEST_RECORD=1, the recording of `program` is rewritten first."""
    path = get_recording_path(program)
    replies = record_replies(url)
    if os.environ.get("SLURMSERVE_TEST_RECORD"):
        path.write_text(json.dumps(replies, indent=1) + "\n")
    assert find_differences(json.loads(path.read_text()), replies) == []


def get_worker_url(job, step_name):
    """Return the URL of a running worker's own server: its system port under Dynamo, else its --port."""
    command_lines = job.lab.list_job_processes()
    pid = next(pid for pid in job.list_pids(step_name) if re.search(" --(model|port)", command_lines.get(pid, "")))
    argv = command_lines[pid].split()
    port = read_process_env(pid).get("DYN_SYSTEM_PORT") or argv[argv.index("--port") + 1]
    return f"http://{job.lab.get_node_address(job.get_step(step_name)['nodes'][0])}:{port}"
