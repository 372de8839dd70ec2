"""The stored records of the result history, and its views in the REST API."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.model.frontier import MeasureView
from orchestrator.model.job import DamagedFile
from orchestrator.model.results import PointVerdict

DEFAULT_RUN_LIMIT = 200
MAX_RUN_LIMIT = 2000

EngineKind = Literal["real", "mocker", "rehearsal"]
ChangeKind = Literal["image", "version", "flag", "setting"]
ShiftKind = Literal["step", "unconfirmed", "outlier"]


@dataclass(frozen=True, kw_only=True, slots=True)
class RecordedPoint:
    label: str
    """Identifies the point across runs, such as `1024/1024 at concurrency 8`."""
    verdict: PointVerdict
    """Only a valid point is part of a trend."""
    concurrency: int | None = None
    """None for a point without one, such as an evaluation."""
    ended_at: float = 0.0
    """0 if the result does not record it."""
    is_inherited: bool = False
    """`--resume` copied the result from an earlier job."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The numeric sa-bench keys, as in a job's points."""


@dataclass(frozen=True, kw_only=True)
class RecordedRun:
    """What the history keeps of one job or one result directory."""

    name: str
    """The recipe's name. Runs of one name and equal conditions form a series."""
    source: str
    """The directory that held the results."""
    measured_at: float
    """When its last point ended."""
    engine_kind: EngineKind
    """Whether a real engine or a mocker served the points."""
    facts: dict[str, str]
    """The masked provenance by dotted key, such as `versions.sglang`."""
    points: list[RecordedPoint]
    """Valid and invalid ones."""


@dataclass(frozen=True, kw_only=True)
class HistoryImport:
    added: int = 0
    """The number of runs that the history did not have."""
    updated: int = 0
    """The number of runs that replaced their earlier record, for example with another name."""
    unchanged: int = 0
    """The number of runs that the history already had."""


@dataclass(frozen=True, kw_only=True)
class HistoryChange:
    kind: ChangeKind
    """`flag` is an engine's argument or environment variable, and `setting` any other key."""
    key: str
    """The dotted key in the recipe or in the provenance."""
    before: str | None
    """None if it was not set."""
    after: str | None
    """None if it is no longer set."""


@dataclass(frozen=True, kw_only=True)
class HistoryRun:
    run: str
    """A job's id, or an id that starts with `import-`."""
    measured_at: float
    """When its last point ended."""
    source: str
    """The directory that held the results. It may no longer exist."""
    has_job: bool
    """Whether the daemon still has the job."""
    excluded_point_count: int
    """The number of its points that are invalid or unverified."""
    changes: list[HistoryChange]
    """The differences from the previous run."""


@dataclass(frozen=True, kw_only=True)
class HistoryTrend:
    """The selected measure of one point, over the runs."""

    point: str
    """The point's label."""
    concurrency: int | None
    """None for a point without one."""
    values: list[float | None]
    """One for each of `runs`. None where the run has no valid result."""
    margins: list[float | None]
    """The half-width of each value's 95% confidence interval, if the point was repeated."""
    noise_percent: float | None
    """The standard deviation between runs. None if there are too few runs to judge a change."""


@dataclass(frozen=True, kw_only=True)
class PointShift:
    point: str
    """The point's label."""
    before: float
    """The mean of the earlier runs."""
    after: float
    """The mean of the runs that show the shift."""
    percent: float
    """The relative change from `before` to `after`."""
    noise_percent: float
    """The standard deviation between the earlier runs."""


@dataclass(frozen=True, kw_only=True)
class HistoryShift:
    """A measure that moved beyond its noise at one run."""

    run: str
    """The first run with the new value."""
    previous_run: str
    """The last run with the earlier value."""
    measured_at: float
    """When `run` ended."""
    kind: ShiftKind
    """A `step` lasted, an `outlier` did not, and an `unconfirmed` shift has no later run yet."""
    measure: MeasureView
    """The measure that moved."""
    is_regression: bool
    """Whether it moved in the worse direction."""
    points: list[PointShift]
    """The points at which it moved, the largest change first."""
    changes: list[HistoryChange]
    """The differences between `previous_run` and `run`."""


@dataclass(frozen=True, kw_only=True)
class SeriesSummary:
    """The runs of one recipe with the same model, GPU type, workload and kind of engine."""

    name: str
    """The recipe's name."""
    latest_run: str
    """Its id selects the series, as that of any other run does."""
    measured_at: float
    """When the latest run ended."""
    run_count: int
    """The number of runs in the series."""
    model: str
    """Empty if the results do not record it."""
    gpu_type: str
    """Empty if the results do not record it."""
    workload: str
    """The benchmark's type and lengths. In a list, also the settings that distinguish it from similar series."""
    engine_kind: EngineKind
    """Whether a real engine or a mocker served the points."""
    has_enough_runs: bool
    """Whether any point has enough valid runs to tell a change from noise."""
    latest_shift: HistoryShift | None
    """The latest shift that is not an outlier."""


@dataclass(frozen=True, kw_only=True)
class SeriesView:
    summary: SeriesSummary
    """The series' entry in the list."""
    measure: MeasureView
    """The measure of `trends`."""
    measures: list[MeasureView]
    """The measures that some point has."""
    runs: list[HistoryRun]
    """The latest runs, oldest first."""
    trends: list[HistoryTrend]
    """One for each point that has the measure."""
    shifts: list[HistoryShift]
    """Those of `measure` and of the main measures, newest first."""
    required_run_count: int
    """The number of valid runs that a point needs before a change can be judged."""


@dataclass(frozen=True, kw_only=True)
class SeriesPage:
    series: list[SeriesSummary]
    """The series of this page's recipes, the most recently run first."""
    total: int
    """The number of recipe names that match."""
    next_cursor: str | None
    """None on the last page."""
    is_complete: bool
    """False while the daemon is still adding earlier jobs or reading the history's files."""
    damaged_files: list[DamagedFile]
    """Records that cannot be read or written, and whose runs are missing."""
