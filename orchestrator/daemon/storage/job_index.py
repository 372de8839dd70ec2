"""The SQLite index of all jobs, on local disk. It can be rebuilt from the job directories."""

import contextlib
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from orchestrator.daemon.storage.job_record import JobRecord
from orchestrator.daemon.storage.time_accounting import compute_account
from orchestrator.host.files import get_backup_path
from orchestrator.model.job import Account, DamagedFile, State

INDEX_FILE = "index.sqlite"

LabelKind = Literal["sweep", "tag", "slurm", "key", "work", "deployment", "model"]

_SCHEMA_VERSION = 2
# Records are kept apart from `jobs`, so that filters and counts scan only small rows.
_SCHEMA = f"""
CREATE TABLE jobs (job TEXT PRIMARY KEY, root TEXT, live INTEGER, state TEXT, cluster TEXT, words TEXT,
                   created REAL, ended REAL);
CREATE INDEX jobs_created ON jobs (created);
CREATE INDEX jobs_state ON jobs (state, created);
CREATE TABLE records (job TEXT PRIMARY KEY, account BLOB, record BLOB);
CREATE TABLE labels (kind TEXT, value TEXT, job TEXT, PRIMARY KEY (kind, value, job)) WITHOUT ROWID;
CREATE INDEX labels_job ON labels (job);
CREATE TABLE sweeps (sweep TEXT PRIMARY KEY, name TEXT, created REAL);
CREATE TABLE damaged_files (root TEXT PRIMARY KEY, files BLOB);
PRAGMA user_version = {_SCHEMA_VERSION};
"""
_HAS_LABEL = "job IN (SELECT job FROM labels WHERE kind = ? AND value = ?)"

_decode_record = msgspec.json.Decoder(JobRecord).decode
_decode_account = msgspec.json.Decoder(Account).decode


@dataclass(frozen=True, kw_only=True)
class JobFilter:
    states: Sequence[State] = ()
    labels: Sequence[tuple[LabelKind, str]] = ()
    cluster: str | None = None
    search: str | None = None
    ended_before: float | None = None

    def to_sql(self) -> tuple[str, list[Any]]:
        clauses: list[tuple[str, Sequence[Any]]] = [(_HAS_LABEL, label) for label in self.labels]
        if self.states:
            clauses.append((f"state IN ({', '.join('?' * len(self.states))})", self.states))
        if self.cluster is not None:
            clauses.append(("cluster = ?", [self.cluster]))
        if self.search:
            clauses.append(("instr(words, ?)", [self.search.lower()]))
        if self.ended_before is not None:
            clauses.append(("ended < ?", [self.ended_before]))
        return " AND ".join(text for text, _ in clauses) or "1", [v for _, values in clauses for v in values]


@dataclass(frozen=True)
class SweepMember:
    """The fields of a job that a sweep's view needs."""

    job: str
    state: State
    ended_at: float | None
    account: Account


class IndexEntry(NamedTuple):
    store_key: str
    record: JobRecord


class JobIndex:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    @classmethod
    def open(cls, home: Path) -> JobIndex:
        """Recreate the index if it is damaged or has another schema version. A damaged one is backed up."""
        path = home / INDEX_FILE
        db = sqlite3.connect(path)
        try:
            version_and_integrity = db.execute("SELECT * FROM pragma_user_version, pragma_quick_check").fetchone()
        except sqlite3.DatabaseError:
            version_and_integrity = None
        if version_and_integrity != (_SCHEMA_VERSION, "ok"):
            if version_and_integrity is None or version_and_integrity[1] != "ok":
                backup = get_backup_path(path)
                for suffix in ("", "-wal"):
                    with contextlib.suppress(FileNotFoundError):
                        Path(f"{path}{suffix}").rename(f"{backup}{suffix}")
            db.close()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            path.touch(mode=0o600)
            db = sqlite3.connect(path)
            db.executescript(_SCHEMA)
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        return cls(db)

    @classmethod
    def open_read_only(cls, home: Path) -> JobIndex:
        """Open the index whether or not a daemon is running. Raises sqlite3.Error if it does not exist."""
        return cls(sqlite3.connect(f"{(home / INDEX_FILE).as_uri()}?mode=ro", uri=True))

    def close(self) -> None:
        self._db.close()

    def put_records(self, store_key: str, records: Iterable[JobRecord], *, is_active: bool) -> None:
        """`is_active` marks jobs whose directory must be read again when a daemon starts."""
        now = time.time()
        with self._db as db:
            for record in records:
                job = record.job
                search_text = "\n".join((job, record.name, record.recipe, record.variant)).lower()
                db.execute(
                    "REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    (
                        job,
                        store_key,
                        is_active,
                        record.state,
                        record.cluster,
                        search_text,
                        record.created_at,
                        record.ended_at,
                    ),
                )
                db.execute(
                    "REPLACE INTO records VALUES (?, ?, ?)",
                    (job, msgspec.json.encode(compute_account(record, now)), msgspec.json.encode(record)),
                )
                db.executemany(
                    "INSERT OR IGNORE INTO labels VALUES (?, ?, ?)",
                    [(kind, value, job) for kind, value in _list_labels(record) if value],
                )
                db.executemany(
                    "INSERT INTO sweeps VALUES (?, ?, ?)"
                    " ON CONFLICT DO UPDATE SET created = max(created, excluded.created)",
                    [
                        (sweep, name, record.sweep_joined_at.get(sweep, record.created_at))
                        for sweep, name in record.sweeps.items()
                    ],
                )

    def delete_jobs(self, jobs: Iterable[str]) -> None:
        rows = [(job,) for job in jobs]
        if not rows:
            return
        with self._db as db:
            for table in ("jobs", "records", "labels"):
                db.executemany(f"DELETE FROM {table} WHERE job = ?", rows)
            db.execute("DELETE FROM sweeps WHERE sweep NOT IN (SELECT value FROM labels WHERE kind = 'sweep')")

    def list_store_jobs(self, store_key: str) -> dict[str, bool]:
        """Return the ids of the store's jobs, each with whether the job is active."""
        return dict(self._db.execute("SELECT job, live FROM jobs WHERE root = ?", (store_key,)))

    def is_active(self, job: str) -> bool:
        return self._db.execute("SELECT 1 FROM jobs WHERE job = ? AND live", (job,)).fetchone() is not None

    def list_stores(self) -> list[str]:
        return [store_key for (store_key,) in self._db.execute("SELECT DISTINCT root FROM jobs")]

    def get_damaged_files(self, store_key: str) -> list[DamagedFile]:
        row = self._db.execute("SELECT files FROM damaged_files WHERE root = ?", (store_key,)).fetchone()
        return msgspec.json.decode(row[0], type=list[DamagedFile]) if row else []

    def put_damaged_files(self, store_key: str, files: Iterable[DamagedFile]) -> None:
        """A write error is ignored: the list is then lost only if the daemon restarts."""
        with contextlib.suppress(sqlite3.OperationalError), self._db as db:
            db.execute("REPLACE INTO damaged_files VALUES (?, ?)", (store_key, msgspec.json.encode(list(files))))

    def get_entry(self, job: str) -> IndexEntry | None:
        query = "SELECT root, record FROM jobs JOIN records USING (job) WHERE job = ?"
        row = self._db.execute(query, (job,)).fetchone()
        return IndexEntry(row[0], _decode_record(row[1])) if row else None

    def find_by_prefix(self, kind: Literal["job", "sweep"], prefix: str) -> list[str]:
        query = f"SELECT {kind} FROM {kind}s WHERE {kind} BETWEEN ?1 AND ?1 || '~' LIMIT 5"
        return [name for (name,) in self._db.execute(query, (prefix,))]

    def find_job_ids(self, job_filter: JobFilter, *, before: float = float("inf"), limit: int = -1) -> list[str]:
        """Return the ids of the matching jobs created before `before`, newest first."""
        text, values = job_filter.to_sql()
        query = f"SELECT job FROM jobs WHERE {text} AND created < ? ORDER BY created DESC LIMIT ?"
        return [job for (job,) in self._db.execute(query, [*values, before, limit])]

    def count_jobs(self, job_filter: JobFilter) -> int:
        text, values = job_filter.to_sql()
        return int(self._db.execute(f"SELECT count(*) FROM jobs WHERE {text}", values).fetchone()[0])

    def count_by_state(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT state, count(*) FROM jobs GROUP BY state"))

    def list_latest_job_per_cluster(self) -> list[str]:
        return [job for job, _ in self._db.execute("SELECT job, max(created) FROM jobs GROUP BY root, cluster")]

    def get_sweep(self, sweep: str) -> tuple[str, float]:
        """Return the sweep's name and creation time."""
        row = self._db.execute("SELECT name, created FROM sweeps WHERE sweep = ?", (sweep,)).fetchone()
        return row[0], row[1]

    def list_sweeps(self) -> list[str]:
        """Newest first."""
        return [sweep for (sweep,) in self._db.execute("SELECT sweep FROM sweeps ORDER BY created DESC, sweep")]

    def list_sweep_members(self, sweep: str) -> list[SweepMember]:
        """Oldest first."""
        query = f"SELECT job, state, ended, account FROM jobs JOIN records USING (job) WHERE {_HAS_LABEL}"
        rows = self._db.execute(f"{query} ORDER BY created", ("sweep", sweep))
        return [SweepMember(job, state, ended, _decode_account(blob)) for job, state, ended, blob in rows]


def _list_labels(record: JobRecord) -> Iterator[tuple[LabelKind, str | None]]:
    yield "key", record.idempotency_key
    yield "work", record.digests.work
    yield "deployment", record.digests.deployment
    yield "model", record.digests.model
    yield from (("sweep", sweep) for sweep in record.sweeps)
    yield from (("tag", tag) for tag in record.tags)
    yield from (("slurm", attempt.slurm_job_id) for attempt in record.attempts if attempt.owner_job is None)
