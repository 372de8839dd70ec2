"""The SQLite index of the history, on local disk. It is rebuilt from the record files."""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from orchestrator.model.history import EngineKind, RecordedRun, SeriesSummary
lazy from orchestrator.report.history.records import SeriesPoint, SeriesRun, build_series_points, compute_digest
lazy from orchestrator.report.history.series import RunSeries
lazy from orchestrator.report.measures import MEASURES

_INDEX_FILE = "history.sqlite"
# Increment it when the schema or any computation whose result is stored here changes.
_SCHEMA_VERSION = 2
# A recipe's `summaries` are NULL while its runs' `series` are out of date.
_SCHEMA = """
CREATE TABLE runs (run TEXT PRIMARY KEY, store TEXT, version TEXT, name TEXT, measured REAL, engine_kind TEXT,
                   facts TEXT, source TEXT, series INTEGER);
CREATE INDEX runs_name ON runs (name, measured);
CREATE TABLE points (run TEXT PRIMARY KEY, data BLOB);
CREATE TABLE facts (digest TEXT PRIMARY KEY, data BLOB);
CREATE TABLE recipes (name TEXT PRIMARY KEY, measured REAL, summaries BLOB);
"""


class RunConditions(NamedTuple):
    """What decides the series of a run. Most runs of a recipe share theirs."""

    engine_kind: EngineKind
    digest: str
    facts: dict[str, str]


class HistoryIndex:
    def __init__(self, home: Path) -> None:
        self._path = home / _INDEX_FILE

    @cached_property
    def _db(self) -> sqlite3.Connection:
        """Opened on first use. A damaged index, or one of another version, is recreated."""
        version = zlib.crc32(repr((_SCHEMA_VERSION, list(MEASURES))).encode()) >> 1
        db, state = sqlite3.connect(self._path), None
        with contextlib.suppress(sqlite3.DatabaseError):
            state = db.execute("SELECT * FROM pragma_user_version, pragma_quick_check").fetchone()
        if state != (version, "ok"):
            db.close()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._path.touch(mode=0o600)
            db = sqlite3.connect(self._path)
            db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {version}; COMMIT;")
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        return db

    def close(self) -> None:
        if "_db" in vars(self):
            self._db.close()

    def put_run(self, store_key: str, run_id: str, version: str, record: RecordedRun) -> None:
        """`version` is that of the record's file. A run without points is in no series."""
        digest, name = compute_digest(record.facts), record.name if record.points else None
        row = (run_id, store_key, version, name, record.measured_at, record.engine_kind, digest, record.source)
        points = msgspec.msgpack.encode(build_series_points(run_id, record))
        with self._db as db:
            self._delete_run(run_id)
            db.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)", row)
            db.execute("INSERT INTO points VALUES (?, ?)", (run_id, points))
            db.execute("INSERT OR IGNORE INTO facts VALUES (?, ?)", (digest, msgspec.msgpack.encode(record.facts)))
            self._invalidate_recipe(name)

    def delete_runs(self, run_ids: Iterable[str]) -> None:
        with self._db:
            for run_id in run_ids:
                self._delete_run(run_id)

    def list_store_keys(self) -> list[str]:
        return [key for (key,) in self._db.execute("SELECT DISTINCT store FROM runs")]

    def list_versions(self, store_key: str) -> dict[str, str]:
        return dict(self._db.execute("SELECT run, version FROM runs WHERE store = ?", (store_key,)))

    def find_runs(self, prefix: str) -> list[tuple[str, str]]:
        """Return the id and the recipe name of the first few runs whose id starts with `prefix`."""
        query = "SELECT run, name FROM runs WHERE run BETWEEN ?1 AND ?1 || '~' AND name NOT NULL LIMIT 5"
        return self._db.execute(query, (prefix,)).fetchall()

    def list_recipes(self, search: str) -> list[str]:
        """Return the names that contain `search`, the most recently run first."""
        names = self._db.execute("SELECT name FROM recipes ORDER BY measured DESC, name")
        return [name for (name,) in names if search.casefold() in name.casefold()]

    def list_stale_recipes(self) -> list[str]:
        query = "SELECT name FROM recipes WHERE summaries IS NULL ORDER BY measured DESC"
        return [name for (name,) in self._db.execute(query)]

    def get_summaries(self, name: str) -> list[SeriesSummary] | None:
        """Return None if they are out of date."""
        row = self._db.execute("SELECT summaries FROM recipes WHERE name = ?", (name,)).fetchone()
        return row[0] and msgspec.msgpack.decode(row[0], type=list[SeriesSummary]) if row else []

    def put_summaries(self, name: str, summaries: Sequence[SeriesSummary]) -> None:
        with self._db as db:
            db.execute("UPDATE recipes SET summaries = ? WHERE name = ?", (msgspec.msgpack.encode(summaries), name))

    def list_conditions(self, name: str) -> list[RunConditions]:
        """Return the distinct conditions of the recipe's runs, oldest first."""
        query = "SELECT engine_kind, facts FROM runs WHERE name = ? GROUP BY 1, 2 ORDER BY min(measured), 1, 2"
        rows = self._db.execute(query, (name,)).fetchall()
        return [RunConditions(engine_kind, digest, self._get_facts(digest)) for engine_kind, digest in rows]

    def put_series_numbers(self, name: str, conditions: Sequence[RunConditions], numbers: Sequence[int]) -> None:
        by_key = {(each.engine_kind, each.digest): number for each, number in zip(conditions, numbers, strict=True)}
        with self._db as db:
            rows = db.execute("SELECT run, engine_kind, facts FROM runs WHERE name = ?", (name,)).fetchall()
            db.executemany(
                "UPDATE runs SET series = ?1 WHERE run = ?2 AND series IS NOT ?1",
                [(by_key[engine_kind, digest], run_id) for run_id, engine_kind, digest in rows],
            )

    def get_series_number(self, run_id: str) -> int:
        return int(self._db.execute("SELECT series FROM runs WHERE run = ?", (run_id,)).fetchone()[0])

    def load_series(self, name: str, number: int) -> RunSeries:
        query = """SELECT run, source, measured, facts, data, engine_kind FROM runs JOIN points USING (run)
                   WHERE name = ? AND series = ? ORDER BY measured, run"""
        rows = self._db.execute(query, (name, number)).fetchall()
        get_facts, decode_points = cache(self._get_facts), msgspec.msgpack.Decoder(list[SeriesPoint]).decode
        runs = [
            SeriesRun(run_id, source, measured_at, get_facts(digest), decode_points(points))
            for run_id, source, measured_at, digest, points, _ in rows
        ]
        return RunSeries(name=name, engine_kind=rows[0][-1], runs=runs)

    def _get_facts(self, digest: str) -> dict[str, str]:
        [data] = self._db.execute("SELECT data FROM facts WHERE digest = ?", (digest,)).fetchone()
        return msgspec.msgpack.decode(data, type=dict[str, str])

    def _delete_run(self, run_id: str) -> None:
        self._db.execute("DELETE FROM points WHERE run = ?", (run_id,))
        for (name,) in self._db.execute("DELETE FROM runs WHERE run = ? RETURNING name", (run_id,)).fetchall():
            self._invalidate_recipe(name)

    def _invalidate_recipe(self, name: str | None) -> None:
        self._db.execute("DELETE FROM recipes WHERE name = ?", (name,))
        query = "INSERT INTO recipes SELECT name, measured, NULL FROM runs WHERE name = ? ORDER BY 2 DESC LIMIT 1"
        self._db.execute(query, (name,))
