import errno

import pytest

from orchestrator.model.attempt import AttemptOutcome, AttemptStatus, PointProgress, Span
from orchestrator.model.cause import Cause
from orchestrator.model.codec import decode_json
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.results import PointResult
from orchestrator.model.secrets import MASK, SecretRedactor
from orchestrator.supervisor.common.status_writer import StatusWriter


def create_writer(directory, **env):
    status = AttemptStatus(slurm_job_id="1", nodes=("n1",), phase="starting", started_at=1, updated_at=1)
    return StatusWriter(AttemptDirectory(directory), status, SecretRedactor(env), None)


def read_status(directory):
    return decode_json(AttemptDirectory(directory).status_file.read_bytes(), AttemptStatus)


async def test_a_numeric_secret_is_masked_only_in_text_fields(tmp_path):
    writer = create_writer(tmp_path, MY_PASSWORD="131072")
    writer.record_results(PointResult(point="p", verdict="invalid", isl=131072, reasons=("got 131072",)))
    writer.record_outcome(AttemptOutcome(state="failed", cause=Cause(code="x", cause="said 131072", text="key=131072")))

    status = read_status(tmp_path)
    assert (status.points[0].isl, status.points[0].reasons) == (131072, (f"got {MASK}",))
    assert (status.outcome.cause.cause, status.outcome.cause.text) == (f"said {MASK}", f"key={MASK}")
    assert "131072" not in AttemptDirectory(tmp_path).events_file.read_text()


@pytest.mark.parametrize(("error_number", "ends_the_job"), [(errno.ESTALE, False), (errno.ENOSPC, True)])
async def test_only_a_full_disk_ends_the_job_at_the_first_failed_write(
    tmp_path, monkeypatch, error_number, ends_the_job
):
    def fail_write(*_):
        monkeypatch.undo()
        raise OSError(error_number, "planted")

    writer = create_writer(tmp_path)
    monkeypatch.setattr("orchestrator.supervisor.common.status_writer.replace_file", fail_write)
    writer.record_results(PointResult(point="p", verdict="valid"))
    assert (writer.write_error is not None) == ends_the_job

    writer.record_outcome(AttemptOutcome(state="succeeded"))
    assert read_status(tmp_path).points[0].point == "p"


async def test_provisional_spans_are_published_and_then_replaced_by_exact_ones(tmp_path):
    writer = create_writer(tmp_path)
    for stage, done in (("preparing", 0), ("warm-up", 0), ("measuring", 0), ("measuring", 1)):
        writer.set_progress(PointProgress(point="p", stage=stage, done=done))
    writer.record_results(PointResult(point="the one before", verdict="valid"))
    assert [(s.kind, s.end is None) for s in read_status(tmp_path).spans] == [("warm-up", False), ("measuring", True)]

    writer.add_span(exact := Span(kind="measuring", start=5, end=6))
    writer.record_outcome(AttemptOutcome(state="succeeded"))
    assert read_status(tmp_path).spans == (exact,)


async def test_an_interrupted_point_keeps_its_warm_up_and_measuring_spans(tmp_path):
    writer = create_writer(tmp_path)
    for stage in ("warm-up", "measuring"):
        writer.set_progress(PointProgress(point="p", stage=stage))
    writer.record_results(PointResult(point="p", verdict="invalid", reasons=("cancelled",)))
    writer.record_outcome(AttemptOutcome(state="cancelled"))
    spans = read_status(tmp_path).spans
    assert [span.kind for span in spans] == ["warm-up", "measuring"] and all(span.end for span in spans)
