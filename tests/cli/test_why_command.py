import json

import pytest
from click.testing import CliRunner

from orchestrator.cli.command_group import slurmserve
from orchestrator.model.attempt import AttemptOutcome, AttemptStatus
from orchestrator.model.cause import Cause
from orchestrator.model.codec import encode_json
from orchestrator.model.layout import AttemptDirectory
from tests.support.log_cases import load_cases


def run_why(*arguments):
    return CliRunner().invoke(slurmserve, ["why", *map(str, arguments)])


@pytest.fixture
def outputs(tmp_path):
    (tmp_path / "logs").mkdir()
    next(case for case in load_cases() if case.name == "deepep-handle-then-abort").write_logs(tmp_path / "logs")
    return tmp_path


def test_json_points_at_the_line(outputs):
    cause = json.loads(run_why(outputs, "--json").stdout)
    with open(cause["file"], newline="\n") as log:
        assert log.readlines()[cause["line"] - 1].strip() == cause["text"]
    assert (cause["node"], cause["role"], cause["retry"]) == ("n1", "prefill", "no")
    assert cause["cause"] and cause["advice"]


def test_text_output_shows_the_cause_and_its_effects(outputs):
    cause, effects = run_why(outputs).stdout.split("Set aside")
    assert "invalid resource handle" in cause
    assert "n2_prefill_w0.out" in effects


@pytest.mark.parametrize(("log_name", "shared"), [("benchmark.out", None), ("n1_decode_w0.out", "image")])
def test_only_a_workers_import_error_is_attributed_to_the_image(tmp_path, log_name, shared):
    (tmp_path / log_name).write_text("ModuleNotFoundError: No module named 'httpx'\n")

    cause = json.loads(run_why(tmp_path, "--json").stdout)

    assert cause["shared"] == shared
    assert ("image" in cause["cause"] + cause["advice"]) == bool(shared)
    assert "No module named 'httpx'" in cause["cause"]


STOPPED = "slurmstepd: error: *** STEP 7.1 ON n1 CANCELLED AT 2026-03-04T10:05:00 ***"
FROZEN = AttemptOutcome(state="failed", cause=Cause(code="worker_frozen", cause="decode-0 froze."))


@pytest.mark.parametrize(
    ("outcome", "text", "code"),
    [
        (AttemptOutcome(state="succeeded"), STOPPED, "no_failure"),
        (AttemptOutcome(state="succeeded"), "ValueError: the table is empty", "no_failure"),
        (FROZEN, "", "worker_frozen"),
        (FROZEN, STOPPED, "worker_frozen"),
        (FROZEN, "ValueError: the table is empty", "log"),
        (AttemptOutcome(state="cancelled"), f"ValueError: the table is empty\n{STOPPED}", "log"),
    ],
)
def test_the_recorded_outcome_is_used_unless_an_unsuccessful_attempt_logged_an_error(tmp_path, outcome, text, code):
    attempt = AttemptDirectory(tmp_path)
    attempt.logs_directory.mkdir()
    (attempt.logs_directory / "n1_decode_w0.out").write_text(text)
    report = AttemptStatus(slurm_job_id="7", nodes=("n1",), phase="ended", started_at=0, updated_at=1, outcome=outcome)
    attempt.status_file.write_bytes(encode_json(report))
    assert json.loads(run_why(attempt.logs_directory, "--json").stdout)["code"] == code


def test_custom_rules_are_applied(outputs, tmp_path_factory):
    rules = tmp_path_factory.mktemp("rules")
    (rules / "diagnosis").mkdir()
    (rules / "diagnosis/a.yaml").write_text("- {id: a, match: resource handle, cause: Set MNNVL.}")
    assert "Set MNNVL." in run_why(outputs, "--rules", rules).stdout


@pytest.mark.parametrize(("name", "expected_error"), [("", "holds no logs"), ("absent", "no such directory")])
def test_a_missing_or_empty_directory_is_an_error(tmp_path, name, expected_error):
    result = run_why(tmp_path / name)
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected_error in result.stderr
