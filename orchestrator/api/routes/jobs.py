"""Submitting, reading, cancelling and retrying jobs."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Header, Path, Query, Response
from pydantic import Field

from orchestrator.api.responses import create_error_response, create_json_response
from orchestrator.api.routes.dependencies import (
    MAX_INTEGER,
    DaemonDependency,
    JobRef,
    PageCursor,
    PageLimit,
    RequestBody,
    SelectionRefs,
    WaitSeconds,
)
from orchestrator.model.cause import Cause
from orchestrator.model.errors import UsageError
from orchestrator.model.job import JobPage, JobView, State, Submission, Submitted
from orchestrator.model.records import replace
from orchestrator.model.rest import Problem, Results, Revision

router = APIRouter(prefix="/v1", tags=["jobs"])

_AFTER_REVISION = Query(ge=0, le=MAX_INTEGER, description="Wait until `revision` differs from this value.")

SweepFilter = Annotated[str | None, Query(max_length=64, description="Only the jobs of this sweep.")]
SearchFilter = Annotated[str | None, Query(max_length=200, description="A part of a name, a recipe's path or an id.")]


@dataclass(frozen=True, kw_only=True)
class SubmitRequest(Submission):
    """Recipes to run: `recipes`, or `text`."""

    __pydantic_config__: ClassVar[dict[str, object]] = {"extra": "forbid"}

    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None


class Refs(RequestBody):
    refs: Annotated[list[str], Field(min_length=1, max_length=10_000)]
    """Jobs and sweeps."""


@router.post("/jobs", status_code=201, response_model=Submitted)
async def submit(
    daemon: DaemonDependency,
    submission: SubmitRequest,
    idempotency_key: Annotated[
        str | None, Header(max_length=200, description="Repeating a request with its key adds no job.")
    ] = None,
) -> Response:
    """Check recipes and queue a job for each variant.

    A refused variant does not stop the others, so check `refused`. When every variant is refused, the
    status is 422.
    """
    if idempotency_key:
        if submission.idempotency_key not in (None, idempotency_key):
            raise UsageError("the header and the body give different idempotency keys")
        submission = replace(submission, idempotency_key=idempotency_key)
    submitted = await daemon.submit_jobs(submission)
    if submitted.refused and not submitted.jobs and not submitted.skipped:
        return create_error_response(
            422, Problem(code="refused", what=submitted.refused[0].error, refused=submitted.refused)
        )
    return create_json_response(submitted, 201)


@router.get("/jobs", response_model=JobPage)
async def list_jobs(
    daemon: DaemonDependency,
    state: Annotated[tuple[State, ...], Query(description="Repeat it for any of several states.")] = (),
    sweep: SweepFilter = None,
    tag: Annotated[str | None, Query(max_length=200, description="Only jobs with this tag.")] = None,
    cluster: Annotated[str | None, Query(max_length=200, description="Only jobs on this cluster.")] = None,
    search: SearchFilter = None,
    limit: PageLimit = 50,
    cursor: PageCursor = None,
) -> Response:
    """List jobs, newest first."""
    page = await daemon.list_jobs(
        states=state, sweep=sweep, tag=tag, cluster=cluster, search=search, limit=limit, cursor=cursor
    )
    return create_json_response(page)


@router.get("/job-counts", response_model=dict[str, int])
async def count_jobs(daemon: DaemonDependency, sweep: SweepFilter = None, search: SearchFilter = None) -> Response:
    """Count the matching jobs in each state."""
    return create_json_response(await daemon.count_jobs(sweep=sweep, search=search))


@router.get("/jobs/{job}", response_model=JobView)
async def get_job(
    daemon: DaemonDependency, job: JobRef, after: Annotated[int | None, _AFTER_REVISION] = None, wait: WaitSeconds = 0
) -> Response:
    """Get a job, immediately or after it has changed."""
    return create_json_response(await daemon.get_job(job, after=after, wait_s=wait))


@router.get("/selection", response_model=list[JobView])
async def select(daemon: DaemonDependency, ref: SelectionRefs) -> Response:
    """Get several jobs, and all jobs of sweeps."""
    return create_json_response(await daemon.select_jobs(ref))


@router.get("/revision", response_model=Revision)
async def revision(
    daemon: DaemonDependency, after: Annotated[int, _AFTER_REVISION] = 0, wait: WaitSeconds = 0
) -> Response:
    """Wait until any job changes."""
    return create_json_response(Revision(revision=await daemon.wait_for_revision(after, wait_s=wait)))


@router.post("/jobs/{job}/cancel", response_model=JobView)
async def cancel_job(daemon: DaemonDependency, job: JobRef) -> Response:
    """Cancel a job, in any state. A job that has ended is not changed."""
    return create_json_response((await daemon.cancel_jobs([(await daemon.get_job(job)).job]))[0])


@router.post("/jobs/{job}/retry", response_model=JobView)
async def retry_job(daemon: DaemonDependency, job: JobRef) -> Response:
    """Run the unfinished points of a failed or cancelled job again, or release a held one."""
    return create_json_response((await daemon.retry_jobs([(await daemon.get_job(job)).job]))[0])


@router.post("/selection/cancel", response_model=list[JobView])
async def cancel_several(daemon: DaemonDependency, body: Refs) -> Response:
    """Cancel several jobs and sweeps at once."""
    return create_json_response(await daemon.cancel_jobs(body.refs))


@router.post("/selection/retry", response_model=list[JobView])
async def retry_several(daemon: DaemonDependency, body: Refs) -> Response:
    """Retry the failed, cancelled and held jobs among several jobs and sweeps."""
    return create_json_response(await daemon.retry_jobs(body.refs))


@router.get("/jobs/{job}/results", response_model=Results)
async def results(daemon: DaemonDependency, job: JobRef) -> Response:
    """Get each finished point's verdict and metrics."""
    view = await daemon.get_job(job)
    return create_json_response(
        Results(job=view.job, name=view.name, state=view.state, rehearsal=view.rehearsal, points=view.points)
    )


@router.get("/jobs/{job}/results/{point}", response_model=dict[str, Any])
async def result(
    daemon: DaemonDependency, job: JobRef, point: Annotated[str, Path(description="The name of a point.")]
) -> Response:
    """Get a point's complete result file, including its provenance."""
    return Response(await daemon.read_result(job, point), media_type="application/json")


@router.get("/jobs/{job}/why", response_model=Cause | None)
async def why(daemon: DaemonDependency, job: JobRef) -> Response:
    """Get the root cause of a job's failure, or null when nothing has failed."""
    return create_json_response(await daemon.get_cause(job))


@router.get("/jobs/{job}/plan", response_model=dict[str, Any])
async def plan(daemon: DaemonDependency, job: JobRef) -> Response:
    """Get the plan that the job runs, with its secrets masked."""
    return create_json_response(await daemon.read_plan(job))
