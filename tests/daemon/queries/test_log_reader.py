"""Reading logs: masking, byte ranges and path confinement."""

from pathlib import Path

import pytest

from orchestrator.model.codec import encode_json
from orchestrator.model.errors import NotFoundError
from tests.support.daemon_harness import create_script_recipe

SECRET = "planted-s3cret-value"


async def test_no_reply_contains_a_secret_and_no_read_leaves_the_logs_directory(harness):
    script = 'printf "é\\nsecond\\n"; echo "ValueError: bad $HF_TOKEN and $DB_PASSWORD"; exit 1'
    recipe = create_script_recipe(script)
    recipe["services"][0]["env"] = {"DB_PASSWORD": "planted-in-the-recipe"}
    job = await harness.submit_job(recipe, env={"HF_TOKEN": SECRET})
    view, daemon = await harness.wait_for_state(job, "failed"), harness.daemon
    step = view.steps[0].name
    whole = await daemon.read_log(job, step)
    assert "ValueError: bad ****" in whole.text and whole.complete and "ValueError" in view.cause.text
    assert b"planted" not in encode_json([view, whole, await daemon.read_events(job), await daemon.read_plan(job)])

    pieces, offset = [], 0
    while offset < whole.size:
        chunk = await daemon.read_log(job, step, offset=offset, limit=1)
        pieces, offset = [*pieces, chunk.text], chunk.next_offset
    assert "".join(pieces) == whole.text
    assert (await daemon.read_log(job, step, line=view.cause.line)).text.startswith("ValueError")
    assert (await daemon.read_log(job, step, offset=-5)).text == whole.text[-5:]
    assert (await daemon.read_log(job, step, offset=whole.size + 1)).offset == 0

    logs = Path(view.attempts[0].logs)
    (logs / "link").symlink_to(Path(view.directory, "environment.json"))
    (logs / "directory").symlink_to(view.directory)
    (logs / "loop").symlink_to(logs)
    outside = ["link", "directory/spec.json", "../order.json", "earlier/../order.json", f"{view.directory}/job.json"]
    for name in (*outside, "", "x" * 5000):
        with pytest.raises(NotFoundError):
            await daemon.read_log(job, name)
    names = [file.name for file in await daemon.list_logs(job)]
    assert "supervisor.log" in names and not [name for name in names if name.startswith(("directory/", "loop/"))]
