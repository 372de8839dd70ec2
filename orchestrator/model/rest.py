"""Types that only the REST API and its clients use. Job and sweep types are in `model.job`."""

from dataclasses import dataclass

from orchestrator.model.codec import SHARED_FORMAT
from orchestrator.model.events import Event
from orchestrator.model.job import DamagedFile, JobPoint, Refusal, State, Stats

VERSION_HEADER = "slurmserve-version"


@dataclass(frozen=True, kw_only=True)
class Problem:
    code: str
    """Stable, for programs: `usage`, `not_found`, `conflict`, `refused`, `unauthorized`..."""
    what: str
    where: str = ""
    hint: str = ""
    refused: tuple[Refusal, ...] = ()
    """With the code `refused`: the reason why each variant was refused."""


@dataclass(frozen=True, kw_only=True)
class ErrorReply:
    """The body of every response with a status of 400 or above."""

    error: Problem


@dataclass(frozen=True, kw_only=True)
class Listener:
    """The TCP port. The Unix socket is always open."""

    format: int = SHARED_FORMAT
    address: str | None = None
    """`[HOST:]PORT`. None keeps TCP closed."""
    tls_cert: str | None = None
    tls_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class DaemonInfo:
    version: str
    pid: int
    host: str
    user: str
    home: str
    socket: str
    log: str
    started_at: float
    url: str | None
    """The URL of the TCP port, or None while it is closed."""
    listen_error: str | None
    """Why the saved TCP port could not be opened."""
    may_write: bool
    """False when the request's token is read-only."""
    stats: Stats
    damaged_files: tuple[DamagedFile, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Health:
    status: str
    version: str


@dataclass(frozen=True, kw_only=True)
class Revision:
    revision: int


@dataclass(frozen=True, kw_only=True)
class EventPage:
    events: tuple[Event, ...]
    next_after: int
    """Pass it as `after` to get the next page."""


@dataclass(frozen=True, kw_only=True)
class Results:
    job: str
    name: str
    state: State
    rehearsal: bool
    points: tuple[JobPoint, ...]
