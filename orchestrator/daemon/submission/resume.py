"""Finds, for `--resume`, an earlier job with the same inputs."""

from dataclasses import dataclass

from orchestrator.daemon.inputs.collection import collect_inputs, collect_settings, read_inputs
from orchestrator.daemon.inputs.records import InputDigest, JobInputs, describe_difference
from orchestrator.daemon.lifecycle.input_tracking import describe_lost_points, find_lost_points
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_index import JobFilter
from orchestrator.daemon.storage.job_record import JobRecord, JobSpec
from orchestrator.daemon.submission.cluster_registry import ClusterContext
from orchestrator.images.errors import ImageError
from orchestrator.images.requirements import resolve_versions
from orchestrator.model.codec import FormatError
from orchestrator.model.job import FINAL_STATES, JobPoint
from orchestrator.model.records import replace
from orchestrator.model.results import exclude_planned_points

_UNPREPARED_STATES = ("queued", "held", "preparing")
_MAX_JOBS_PER_RECIPE = 2000


@dataclass(frozen=True, kw_only=True)
class ResumeMatch:
    job: TrackedJob | None = None
    """An earlier job with equal inputs that has succeeded or is unfinished, so that no new job is needed."""
    points: tuple[JobPoint, ...] = ()
    """The valid points that the new job inherits."""
    inputs: JobInputs | None = None
    """The inputs that `points` were measured with."""
    warning: str = ""
    """Why an earlier job's results are not used."""


class ResumeFinder:
    """Handles one submission, and caches its directory scans."""

    def __init__(self, context: ClusterContext, registry: JobRegistry, *, has_canary: bool) -> None:
        self._has_canary = has_canary
        self._context = context
        self._registry = registry
        self._known_trees: dict[str, InputDigest] = {}
        self._jobs_by_recipe: dict[str, list[TrackedJob]] = {}

    async def find_match(self, spec: JobSpec, record: JobRecord) -> ResumeMatch:
        """Raises HostUnreachableError."""
        context = self._context
        equal_jobs = self._registry.find_jobs(JobFilter(labels=[("work", record.digests.work)], cluster=record.cluster))
        candidates = [job for job in equal_jobs or self._find_latest_of_variant(record) if _is_resume_candidate(job)]
        if not candidates:
            return ResumeMatch()
        try:
            versions = await resolve_versions(spec.plan, context.cluster, host=context.store.host, env=context.env)
        except ImageError as error:
            return ResumeMatch(warning=_format_warning(candidates[0], f"{error.where}: {error.what}"))
        inputs = await collect_inputs(spec, context.env, versions, context.store.host, self._known_trees)
        matches = []
        for job in candidates:
            try:
                matches.append(await self._compare_job(job, spec, inputs))
            except (OSError, FormatError) as error:
                matches.append(ResumeMatch(warning=_format_warning(job, f"it cannot be read: {error}")))
            if matches[-1].job:
                return matches[-1]
        return max(matches, key=lambda match: len(match.points))

    async def _compare_job(self, job: TrackedJob, spec: JobSpec, inputs: JobInputs) -> ResumeMatch:
        # A canary judges kept points at once, so their inputs must be compared now.
        is_judged = self._has_canary and bool(job.record.kept_points)
        if job.store.is_served and job.record.state in _UNPREPARED_STATES and not is_judged:
            # Its images and files are not read until preparation, which also validates its points.
            settings = collect_settings(await job.files.read_spec(), await job.files.read_environment())
            difference = describe_difference(settings, collect_settings(spec, self._context.env))
            return ResumeMatch(warning=_format_warning(job, difference)) if difference else ResumeMatch(job=job)
        earlier_inputs, record = await read_inputs(job), job.record
        if difference := describe_difference(earlier_inputs, inputs):
            return ResumeMatch(warning=_format_warning(job, difference))
        lost_points = await find_lost_points(record.kept_points, job.host)
        if (
            job.store.is_served
            and not lost_points
            and (record.state == "succeeded" or record.state not in FINAL_STATES)
        ):
            return ResumeMatch(job=job)
        if spec.plan.benchmark.score_point:
            return ResumeMatch()  # The new job could not score files that are in the earlier job's directory.
        return ResumeMatch(
            points=tuple(
                replace(point, attempt=0) for point in exclude_planned_points(record.kept_points, lost_points)
            ),
            inputs=earlier_inputs and replace(earlier_inputs, verified_attempt=0),
            warning=_format_warning(job, describe_lost_points(lost_points)) if lost_points else "",
        )

    def _find_latest_of_variant(self, record: JobRecord) -> list[TrackedJob]:
        """Return the latest job of the same recipe and variant, if any, so that a warning can name the difference."""
        if record.recipe not in self._jobs_by_recipe:
            job_filter = JobFilter(search=record.recipe, cluster=record.cluster)
            self._jobs_by_recipe[record.recipe] = self._registry.find_jobs(job_filter, limit=_MAX_JOBS_PER_RECIPE)
        identity = (record.recipe, record.variant, record.name)
        return [
            job
            for job in self._jobs_by_recipe[record.recipe]
            if (job.record.recipe, job.record.variant, job.record.name) == identity and _is_resume_candidate(job)
        ][:1]


def _is_resume_candidate(job: TrackedJob) -> bool:
    return job.record.state not in ("failed", "cancelled") or bool(job.record.kept_points)


def _format_warning(job: TrackedJob, reason: str) -> str:
    return f"job {job.id} is not resumed: {reason}"
