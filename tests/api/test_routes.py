"""The REST routes, on the jobs of a lab."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.client.errors import RefusedError
from orchestrator.model.job import Submission
from orchestrator.model.secrets import CREDENTIAL_PATTERN
from tests.support.service import RECIPE_SECRET, SECRET
from tests.support.shared import CHECKOUT

pytestmark = pytest.mark.lab


def parse_event_frames(response):
    """Yield each server-sent event as (id, name, value)."""
    assert response.headers["content-type"].startswith("text/event-stream")
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
        elif "id" in fields:
            yield fields.pop("id"), fields["event"], json.loads(fields["data"])


def test_a_submit_is_repeatable_and_its_sweep_is_paged_cancelled_and_retried(lab_daemon):
    http = lab_daemon.connect_tcp(lab_daemon.create_token())
    recipes = [
        lab_daemon.write_recipe({"name": f"paged-{n}", "sbatch_directives": {"begin": "now+1day"}}) for n in range(3)
    ]
    body = {"recipes": recipes, "cluster": str(lab_daemon.light_cluster), "env": lab_daemon.env}

    first, repeated = (http.post("/v1/jobs", json=body, headers={"idempotency-key": "paged"}) for _ in range(2))

    assert first.status_code == 201
    ids = [job["job"] for job in first.json()["jobs"]]
    assert [job["job"] for job in repeated.json()["jobs"]] == ids
    sweep = first.json()["sweep"]
    page = http.get("/v1/jobs", params={"sweep": sweep, "limit": 2}).json()
    next_page = http.get("/v1/jobs", params={"sweep": sweep, "limit": 2, "cursor": page["next_cursor"]}).json()
    assert [job["job"] for job in page["jobs"] + next_page["jobs"]] == ids[::-1]
    assert (page["total"], next_page["next_cursor"]) == (3, None)
    assert http.get("/v1/jobs", params={"search": "paged-1"}).json()["jobs"][0]["job"] == ids[1]

    assert http.post(f"/v1/jobs/{ids[0]}/retry").status_code == 409
    http.post(f"/v1/sweeps/{sweep}/cancel")
    assert {job.state for job in lab_daemon.client.wait([sweep])} == {"cancelled"}
    assert http.post(f"/v1/sweeps/{sweep}/retry").json()["state"] == "running"
    lab_daemon.client.cancel([sweep])


def test_a_submission_with_no_usable_variant_is_an_error(lab_daemon):
    with pytest.raises(RefusedError, match=r"recipe\.yaml") as caught:
        lab_daemon.client.submit(Submission(text="name: x\nmodle: {}\n", cluster="lab", env=lab_daemon.env))

    assert "modle" in caught.value.refused[0].error


def test_streams_resume_after_the_daemon_is_killed(lab_daemon):
    recipe, gate = lab_daemon.write_gated_recipe()
    [job] = lab_daemon.submit_jobs(recipe)
    log = next(name for name in iter(lambda: find_benchmark_log(lab_daemon, job), 0) if name)
    paths = {"log": f"/v1/jobs/{job}/logs/{log}?follow=true", "event": f"/v1/jobs/{job}/events?follow=true"}
    received = {}
    for kind, path in paths.items():
        with lab_daemon.connect_socket().stream("GET", path) as response:
            received[kind] = [next(parse_event_frames(response))]

    os.kill(lab_daemon.client.info().pid, signal.SIGKILL)
    gate.touch()

    for kind, path in paths.items():
        with lab_daemon.connect_socket().stream(
            "GET", path, headers={"last-event-id": received[kind][0][0]}
        ) as response:
            received[kind] += parse_event_frames(response)
        assert [name for _, name, _ in received[kind]] == [kind] * (len(received[kind]) - 1) + ["end"]
    assert "".join(chunk["text"] for _, _, chunk in received["log"][:-1]) == "before\nafter\n"
    numbers = [event["seq"] for _, _, event in received["event"][:-1]]
    assert numbers == [event.seq for event in lab_daemon.client.events(job)]
    assert "".join(lab_daemon.client.follow_log(job, log)) == "before\nafter\n"


def find_benchmark_log(lab_daemon, job):
    client = lab_daemon.client
    view = client.job(job, after=client.job(job).revision, wait_s=0.2)
    assert not view.ended_at, view.cause
    return next((file.name for file in client.logs(job) if "benchmark" in file.name and file.size), None)


def test_log_routes_stay_in_the_jobs_logs(lab_daemon, tmp_path):
    job, http = lab_daemon.failed_job, lab_daemon.connect_socket()
    outside = tmp_path / "outside.txt"
    outside.write_text("private")
    links = {"file-link": outside, "directory-link": tmp_path}
    for name, target in links.items():
        (Path(job.attempts[0].logs) / name).symlink_to(target)
    names = ["file-link", "directory-link/outside.txt", str(outside), "../../../environment.json", "../order.json"]

    replies = [http.get(f"/v1/jobs/{job.job}/logs/{name.replace('.', '%2E').replace('/', '%2F')}") for name in names]
    listed = http.get(f"/v1/jobs/{job.job}/logs").text

    for name in links:
        (Path(job.attempts[0].logs) / name).unlink()
    assert [reply.status_code for reply in replies] == [404] * len(names)
    assert "outside.txt" not in listed


def test_no_reply_shows_a_secret(lab_daemon):
    http = lab_daemon.connect_socket()
    jobs = lab_daemon.submit_pending_jobs({"environment": {"MY_API_KEY": RECIPE_SECRET}}, count=2)
    sweep = lab_daemon.client.job(jobs[0]).sweep
    routes = http.get("/openapi.json").json()["paths"]
    replies = []
    for job in (lab_daemon.succeeded_job, lab_daemon.failed_job):
        values = {
            "name": [file.name for file in lab_daemon.client.logs(job.job)],
            "point": [point.point for point in job.points if point.file],
        }
        for path in (path for path in routes if "get" in routes[path]):
            key = next((key for key in values if f"{{{key}}}" in path), "none")
            for value in values.get(key, [""]):
                url = path.format(job=job.job, sweep=sweep, run=lab_daemon.succeeded_job.job, **{key: value})
                replies.append(
                    http.get(url, params=dict.fromkeys(("ref", "a", "b"), job.job) | {"pattern": "="})
                    .raise_for_status()
                    .text
                )
        replies += [http.get(f"/v1/jobs/{job.job}/events?follow=true").text]
        replies += [lab_daemon.run(*command, job.job).stdout for command in (["status"], ["logs"])]
    broken = {"text": f"environment: {{HF_TOKEN: {SECRET}}}\nmodel: {SECRET}", "cluster": "lab", "env": lab_daemon.env}
    replies.append(http.post("/v1/jobs", json=broken).text)
    for action in ("cancel", "retry", "cancel"):
        replies.append(http.post(f"/v1/selection/{action}", json={"refs": [sweep]}).raise_for_status().text)
    replies += [
        lab_daemon.failed_submission.stdout,
        lab_daemon.failed_submission.stderr,
        lab_daemon.home.log.read_text(),
    ]

    raw = Path(lab_daemon.failed_job.cause.file).read_text()
    assert SECRET in raw and RECIPE_SECRET in raw and CREDENTIAL_PATTERN.search(raw)
    for reply in replies:
        assert SECRET not in reply and RECIPE_SECRET not in reply and not CREDENTIAL_PATTERN.search(reply)
    offset, name = raw.encode().index(SECRET.encode()), Path(lab_daemon.failed_job.cause.file).name
    chunks = [
        lab_daemon.client.read_log(lab_daemon.failed_job.job, name, offset=offset + n, limit=4).text
        for n in range(0, 24, 4)
    ]
    assert set("".join(chunks)) == {"*"}


def test_metrics_count_the_jobs(lab_daemon):
    families = text_string_to_metric_families(lab_daemon.connect_socket().get("/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}

    assert samples["slurmserve_jobs", "failed"] == lab_daemon.client.jobs(states=["failed"]).total > 0
    assert samples["process_resident_memory_bytes",] > 0


@pytest.mark.parametrize("language", ["bash", "python"])
def test_the_ci_examples_of_the_manual_run(lab_daemon, tmp_path, language):
    section = (CHECKOUT / "docs/api.md").read_text().partition("## A sweep from CI")[2]
    script = re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]
    directory = tmp_path / "recipes"
    directory.mkdir()
    for concurrency in (1, 2):
        Path(lab_daemon.write_recipe({"benchmark": {"concurrencies": [concurrency]}})).rename(
            directory / f"{concurrency}.yaml"
        )
    env = lab_daemon.env | {
        "SLURMSERVE_URL": lab_daemon.get_url(),
        "SLURMSERVE_TOKEN": lab_daemon.create_token(),
        "RECIPES": str(directory),
        "CLUSTER": str(lab_daemon.light_cluster),
        "CI_RUN_ID": f"example-{language}",
    }

    program = {"bash": "bash", "python": sys.executable}[language]
    process = subprocess.run([program, "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True)

    assert process.returncode == 0, process.stdout + process.stderr
    results = [json.loads(file.read_text()) for file in (tmp_path / "results").iterdir()]
    assert sorted(result["max_concurrency"] for result in results) == [1, 2]
