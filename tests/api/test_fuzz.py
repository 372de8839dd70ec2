"""Schemathesis sends what the OpenAPI document allows, and what it forbids."""

import itertools

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.support.service import DaemonUnderTest

MAX_EXAMPLES = 25


def confine_paths(body, directory):
    """The daemon reads the files that a request names, so rewrite each name to a path inside `directory`."""

    def confine_path(name):
        return f"{directory}/x{name.replace('/', '_')}" if isinstance(name, str) else name

    if not isinstance(body, dict):
        return body
    body = {key: value for key, value in body.items() if key not in ("webhook", "outputs")}
    if isinstance(body.get("recipes"), list):
        body["recipes"] = [confine_path(name) for name in body["recipes"]]
    if isinstance(body.get("env"), dict):
        body["env"] = {f"FUZZ_{name}": value for name, value in body["env"].items()}
    for key in {"setup_script", "name"} & body.keys():
        body[key] = confine_path(body[key])
    return body | {
        "cwd": str(directory),
        "cluster": confine_path(body["cluster"]) if body.get("cluster") else "cluster.yaml",
    }


def fuzz_operations(daemon, is_selected, adjust_case):
    url = daemon.get_url()
    schema = schemathesis.openapi.from_dict(daemon.connect_socket().get("/openapi.json").json())
    # Several tokens, so that the rate limit does not reject requests before they reach the routes.
    tokens = itertools.cycle([daemon.create_token() for _ in range(10)])
    operations = [result.ok() for result in schema.get_all_operations() if is_selected(result.ok())]
    statuses = set()
    for operation in operations:
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @settings(
            max_examples=MAX_EXAMPLES,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of(modes if list(operation.iter_parameters()) or operation.body else modes[:1]), st.booleans())
        def send_case(case, use_real_job):
            if isinstance(case.query, dict):
                case.query.pop("wait", None)
            adjust_case(case, use_real_job)
            response = case.call(base_url=url, headers={"Authorization": f"Bearer {next(tokens)}"})
            assert response.status_code < 500, f"{case.as_curl_command()}\n{daemon.home.log.read_text()[-3000:]}"
            case.validate_response(response, checks=[status_code_conformance, response_schema_conformance])
            statuses.add(response.status_code)

        send_case()
    return statuses


def test_no_write_is_a_server_error(tmp_path):
    """This daemon has no Slurm, and the only cluster that it can find is in the test's directory."""
    (tmp_path / "slurm.conf").touch()
    profile = f"output_dir: {tmp_path}/out\njobs_dir: {tmp_path}/jobs\nenv: {{SLURM_CONF: {tmp_path}/slurm.conf}}\n"
    (tmp_path / "cluster.yaml").write_text(profile)

    def adjust_case(case, _):
        if case.path in ("/v1/jobs", "/v1/clusters", "/v1/nodes"):
            case.body = confine_paths(case.body, tmp_path)

    with DaemonUnderTest(tmp_path / "home") as daemon:
        daemon.run("daemon", "start", env={"HOME": str(tmp_path), "PATH": str(tmp_path)})
        assert fuzz_operations(daemon, lambda operation: operation.method != "get", adjust_case) >= {
            200,
            204,
            400,
            404,
            422,
        }


def test_no_read_is_a_server_error(lab_daemon):
    def adjust_case(case, use_real_job):
        if use_real_job and case.path_parameters and "job" in case.path_parameters:
            case.path_parameters["job"] = lab_daemon.failed_job.job
            if "name" in case.path_parameters and case.query:
                case.path_parameters["name"] = "supervisor.log"
        elif isinstance(case.query, dict):
            # A prefix could name another test's running job, whose stream would not end.
            case.query.pop("follow", None)

    assert fuzz_operations(lab_daemon, lambda operation: operation.method == "get", adjust_case) >= {200, 400, 404}
