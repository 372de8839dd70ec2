import contextlib
import hashlib
import hmac
import json

import pytest
from aiohttp import web

from orchestrator.model.errors import UsageError
from tests.support.daemon_harness import create_script_recipe, create_sweep
from tests.support.wait import wait_until_async


@contextlib.asynccontextmanager
async def serve_webhook(handler):
    app = web.Application()
    app.router.add_post("/hook", handler)
    await (server := web.AppRunner(app)).setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{server.addresses[0][1]}/hook"
    finally:
        await server.cleanup()


async def test_a_rejected_post_is_not_repeated_and_is_recorded_as_an_event(harness):
    requests = []

    async def reject(request):
        requests.append(request)
        return web.Response(status=404)

    async def list_webhook_events():
        return [event.message for event in await harness.daemon.read_events(job) if event.kind == "webhook"]

    async with serve_webhook(reject) as url:
        job = await harness.submit_job(create_script_recipe(), webhook=url)
        messages = await wait_until_async(list_webhook_events)
    assert messages == [f"the webhook for {job} was not delivered: status 404"]
    assert len(requests) == (await harness.daemon.get_stats()).webhook_failures == 1


async def test_the_end_of_each_job_and_of_the_sweep_is_posted_even_across_a_restart(harness):
    requests, is_unavailable = [], True

    async def receive(request):
        body = await request.read()
        signature = hmac.new(b"hook-key", body, hashlib.sha256).hexdigest()
        requests.append(
            (is_unavailable, json.loads(body), request.headers["X-Slurmserve-Signature"] == f"sha256={signature}")
        )
        return web.Response(status=503 if is_unavailable else 204)

    async with serve_webhook(receive) as url:
        recipe = create_sweep(create_script_recipe(), a={"name": "a"}, b={"name": "b"})
        submitted = await harness.submit(recipe, env={"SLURMSERVE_WEBHOOK_SECRET": "hook-key"}, webhook=url)
        await wait_until_async(lambda: len({body["job"]["job"] for _, body, _ in requests}) == 2)
        await harness.stop()
        is_unavailable = False
        await harness.start()
        await wait_until_async(lambda: len({body["text"] for refused, body, _ in requests if not refused}) == 3)
    delivered = {body["text"] for refused, body, signed in requests if signed and not refused}
    assert delivered == {
        *(f"Job {job.job} has ended: succeeded" for job in submitted.jobs),
        f"Sweep {submitted.sweep} has ended: 2 succeeded",
    }
    with pytest.raises(UsageError, match="http"):
        await harness.submit(create_script_recipe(), webhook="ftp://example")
