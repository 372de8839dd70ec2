"""What the real servers answer on each route, for the stand-ins. tests/engines records and verifies it."""

import functools
import json
import re
from pathlib import Path

MODEL_NAME = "recorded-model"
NOT_FOUND = (404, "application/json", b'{"detail":"Not Found"}')


def get_recording_path(program):
    return Path(__file__).with_name(f"{program}.json")


@functools.cache
def _load_recording(program):
    return json.loads(get_recording_path(program).read_text())


def find_reply(program, method, path, model_name):
    """Return the status, content type and body that `program` gives. An unrecorded route gets a 404."""
    recording = _load_recording(program)
    path = re.sub(r"^/v1/models/.+/ready$", f"/v1/models/{MODEL_NAME}/ready", path)
    reply = recording.get(f"{method} {path}") or recording.get(f"{method} {path.partition('?')[0]}")
    if reply is None:
        return NOT_FOUND
    body = reply["body"]
    if reply["content_type"] == "application/json" and body != "":
        body = json.dumps(body, separators=(",", ":"))
    elif isinstance(body, list):
        body = "".join(f"{line}\n" for line in body)
    return reply["status"], reply["content_type"], body.replace(MODEL_NAME, model_name).encode()
