"""Runs a custom benchmark's `score_command` as a further attempt, in a Slurm job without GPUs."""

from orchestrator.daemon.lifecycle.preparation import PreparedJob
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.model.records import replace
from orchestrator.planner.benchmarks.scoring import build_scoring_plan


async def find_attempt_to_score(job: TrackedJob) -> int | None:
    """After a successful attempt, return the one whose files have yet to be scored, if the job has a scoring step."""
    benchmark = (await job.files.read_spec()).plan.benchmark
    if job.record.scored_attempt or benchmark.score_point is None:
        return None
    return next(point.attempt for point in job.record.points if point.planned_name == benchmark.points[0].name)


async def prepare_scoring(job: TrackedJob, prepared: PreparedJob) -> PreparedJob:
    """Return `prepared` with the scoring plan, and give the next attempt the scored attempt's logs directory."""
    directory = job.directory.get_attempt(job.record.next_attempt)
    await job.host.make_dir(directory.path)
    # The link is relative, so that the job's directory can be moved.
    target = f"../{job.record.scored_attempt}/{directory.logs_directory.name}"
    result = await job.host.run_command(["ln", "-sfT", target, str(directory.logs_directory)])
    if result.status:
        raise OSError(f"cannot link {directory.logs_directory} to {target}")
    return replace(prepared, spec=replace(prepared.spec, plan=build_scoring_plan(prepared.spec.plan)))
