"""What release 0.1.0 stored opens whole: each reply holds all that the release replied."""

import json

import pytest

from tests.support.released import find_differences

SCENARIOS = ("succeeded", "guest", "failed", "cancelled", "resumed", "custom", "applied")
# A revision only has to differ after a change.
VOLATILE_KEYS = ("revision",)


def assert_reply_is_kept(expected, actual, ignored_keys=VOLATILE_KEYS):
    assert expected
    assert list(find_differences(expected, actual, ignored_keys=ignored_keys)) == []


def test_the_cli_shows_jobs_results_logs_and_causes(site):
    jobs = list(site.jobs.values())
    for command in ("status", "results"):
        expected = [line for job in jobs for line in site.get_recorded_reply(command, job)]
        assert_reply_is_kept(expected, site.json(command, *jobs))
    failed = site.jobs["failed"]
    for arguments in (("status", "--all"), ("sweeps",), ("why", failed), ("logs", failed)):
        assert_reply_is_kept(site.get_recorded_reply(*arguments), site.json(*arguments))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_api_serves_every_file_of_a_job(site, scenario):
    job = site.jobs[scenario]
    [expected] = site.get_recorded_reply("status", job)
    directory = site.directory / "jobs" / job
    with site.connect_socket() as http:

        def get_json(route=""):
            return http.get(f"/v1/jobs/{job}{route}").raise_for_status().json()

        assert_reply_is_kept(expected, get_json())
        assert_reply_is_kept(json.loads((directory / "spec.json").read_text())["plan"], get_json("/plan"))
        events = [json.loads(line) for line in (directory / "events.jsonl").read_text().splitlines()]
        assert_reply_is_kept(events, get_json("/events")["events"])
        log_files = site.get_recorded_reply("logs", job, "--list")
        assert_reply_is_kept(log_files, get_json("/logs"), ignored_keys=("size", "modified_at"))
        for log_file in log_files:
            with open(log_file["path"], newline="") as file:
                assert get_json(f"/logs/{log_file['name']}")["text"] == file.read()
        for point in (point for point in expected["points"] if point["path"]):
            with open(point["path"]) as file:
                assert get_json(f"/results/{point['point']}") == json.load(file)


def find_missing_fields(value, schema, schemas):
    """Yield each field that the OpenAPI `schema` describes and `value` lacks."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", ()):
        yield from find_missing_fields(value, option, schemas)
    for item in value if isinstance(value, list) else ():
        yield from find_missing_fields(item, schema.get("items", {}), schemas)
    for name, field_schema in schema.get("properties", {}).items() if isinstance(value, dict) else ():
        if name in value:
            yield from find_missing_fields(value[name], field_schema, schemas)
        else:
            yield f"{schema['title']}.{name}"


def test_replies_have_the_fields_that_were_added_since(site):
    with site.connect_socket() as http:
        document = http.get("/openapi.json").json()
        for route in ("/v1/jobs", "/v1/jobs/{job}", "/v1/jobs/{job}/events", "/v1/sweeps", "/v1/nodes"):
            schema = document["paths"][route]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            for path in {route.format(job=job) for job in site.jobs.values()}:
                reply = http.get(path).raise_for_status().json()
                assert set(find_missing_fields(reply, schema, document["components"]["schemas"])) == set(), path


def test_the_quarantine_and_the_tokens_still_hold(site):
    for arguments in (("nodes",), ("token", "list")):
        assert_reply_is_kept(site.get_recorded_reply(*arguments), site.json(*arguments))
    for scope, token in site.manifest["tokens"].items():
        with site.connect_tcp(token) as http:
            assert http.get("/v1/daemon").json()["may_write"] == (scope == "full")


def test_the_image_cache_is_listed_and_verified(site):
    for subcommand in ("list", "verify"):
        arguments = ("images", subcommand, "--cluster", "containers.yaml")
        expected = site.get_recorded_reply(*arguments)
        assert_reply_is_kept(expected, site.json(*arguments), ignored_keys=("used_at",))
