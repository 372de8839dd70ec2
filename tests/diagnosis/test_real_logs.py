"""Root cause analysis of whole logs that real programs wrote. `recording` renews those in `recorded`."""

import json
import re
from pathlib import Path

import pytest

from orchestrator.diagnosis.explain import find_root_cause
from orchestrator.diagnosis.log_scanner import LogScanner
from tests.diagnosis.recording.scenarios import SCENARIOS
from tests.support.shared import SHARED, get_shared_path

RECORDED_DIRECTORY = Path(__file__).with_name("recorded")
PUBLIC_LABELS = [
    json.loads(line) for path in SHARED.glob("logs/labels.jsonl") for line in path.read_text().splitlines()
]


def assert_healthy(directory):
    assert find_root_cause(directory).code == "no_failure"
    for log in directory.iterdir():
        scanner = LogScanner()
        assert not any(map(scanner.scan_chunk, log.read_bytes().splitlines(keepends=True)))


@pytest.mark.parametrize("name", [name for name, scenario in SCENARIOS.items() if scenario.log_name])
def test_the_injected_fault_is_the_cause(name):
    cause = find_root_cause(RECORDED_DIRECTORY / name)
    assert Path(cause.file).name == SCENARIOS[name].log_name
    assert re.search(SCENARIOS[name].pattern, cause.text)
    assert not cause.suspect_nodes


@pytest.mark.parametrize("name", [name for name, scenario in SCENARIOS.items() if not scenario.log_name])
def test_a_healthy_run_has_no_failure_and_no_fatal_line(name):
    assert_healthy(RECORDED_DIRECTORY / name)


@pytest.mark.parametrize("label", PUBLIC_LABELS or [None], ids=lambda label: label and label["case"])
def test_a_public_log_gives_its_labelled_cause(label):
    directory = get_shared_path("logs") / label["case"]
    if label["lines"]:
        cause = find_root_cause(directory)
        assert Path(cause.file).name == label["file"]
        assert cause.line in label["lines"]
    else:
        assert_healthy(directory)
