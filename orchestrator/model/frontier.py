"""The REST API's types for the results of several jobs: their Pareto frontiers and their provenance."""

from dataclasses import dataclass
from typing import Literal

PointStatus = Literal["valid", "invalid", "unverified", "rehearsal", "mocker"]


@dataclass(frozen=True, kw_only=True)
class MeasureView:
    """A quantity that can be an axis, a goal or a column."""

    key: str
    """The name that `x`, `y` and `goal` accept."""
    title: str
    """A short label with the unit."""
    higher_is_better: bool
    """The direction in which a point dominates another."""
    digits: int
    """The number of decimal digits to display."""
    is_share: bool
    """The value is a fraction between 0 and 1, and is displayed as a percentage."""


@dataclass(frozen=True, kw_only=True)
class FrontierPoint:
    job: str
    name: str
    """The job's name, followed by its id if another selected job has the same name."""
    point: str
    status: PointStatus
    """The verdict, or `rehearsal` or `mocker` for a valid point of a simulated engine."""
    remarks: tuple[str, ...]
    """The reasons why the point is not valid, followed by its notes."""
    isl: int | None
    osl: int | None
    concurrency: int | None
    gpus: int | None
    """The GPU count of the deployment's workers."""
    values: dict[str, float]
    """By measure key. A measure that was not measured is absent."""
    margins: dict[str, float]
    """By measure key, the half-width of the 95% confidence interval of a repeated point."""
    on_frontier: bool
    """The point is valid, and no valid point of its chart is better on both axes."""
    meets_goal: bool
    """The point is valid, and satisfies every goal."""


@dataclass(frozen=True, kw_only=True)
class FrontierChart:
    """The points of one model and workload."""

    title: str
    """The model, the workload and its lengths."""
    points: list[FrontierPoint]
    """By job, in ascending order of concurrency."""
    best: FrontierPoint | None
    """The point with the best `y` among those that meet the goal."""
    summary: str
    """One sentence that names `best`, or says why there is none."""
    caveats: list[str]
    """Warnings about the comparability of the points and the certainty of `best`."""


@dataclass(frozen=True, kw_only=True)
class FrontierView:
    x: str
    """The measure key of the horizontal axis."""
    y: str
    """The measure key of the vertical axis, which `best` optimizes."""
    measures: list[MeasureView]
    """The axes, and every other measure that some point has."""
    charts: list[FrontierChart]
    """One for each model and workload."""
    other_points: list[FrontierPoint]
    """Points without a load, such as accuracy scores."""
    incomplete_jobs: list[str]
    """The jobs that have not succeeded, whose missing points could change `best`."""


@dataclass(frozen=True, kw_only=True)
class JobFacts:
    """A job's provenance, flattened and masked."""

    facts: dict[str, str]
    """By dotted key: `recipe.benchmark.isl`, `versions.sglang`, `gpu_type`..."""
    damaged_points: tuple[str, ...] = ()
    """The points whose result files were read, and are not valid JSON."""
