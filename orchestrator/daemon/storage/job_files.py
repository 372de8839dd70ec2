"""The files at the top of a job's directory."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from orchestrator.daemon.storage.damage_registry import READ_ERRORS
from orchestrator.daemon.storage.job_record import RECORD_FILE, SPEC_FILE, JobRecord, JobSpec, StoredEnvironment
from orchestrator.daemon.storage.job_store import JobStore
from orchestrator.daemon.storage.record_file import encode_record
from orchestrator.model.codec import decode_json, encode_json
from orchestrator.model.layout import JobDirectory
from orchestrator.model.secrets import SecretRedactor


def create_redactor(spec: JobSpec, env: Mapping[str, str]) -> SecretRedactor:
    """Return a redactor for the secrets in `env`, in the recipe and in the cluster profile."""
    return SecretRedactor(env, spec.resolved, spec.cluster)


class JobFiles:
    """A read that fails registers the file as damaged, and raises one of `READ_ERRORS`."""

    def __init__(self, store: JobStore, directory: JobDirectory) -> None:
        self._store = store
        self._host = store.host
        self._directory = directory
        self._redactor: SecretRedactor | None = None

    async def create_directory(self, spec: JobSpec, env: dict[str, str], redactor: SecretRedactor) -> None:
        """Create the directory with every file but the record, which marks the job as complete."""
        self._redactor = redactor
        await self._host.make_dir(self._directory.path, mode=0o700)
        await self._host.write_file(
            self._directory.environment_file, encode_json(StoredEnvironment(variables=env)), mode=0o600
        )
        await self._host.write_file(self._directory.path / SPEC_FILE, encode_json(spec), mode=0o600)

    async def write_record(self, record: JobRecord) -> None:
        path = self._directory.path / RECORD_FILE
        await self._store.damage.back_up(path)
        await self._host.write_file(path, encode_record(record), mode=0o600)

    async def read_spec(self) -> JobSpec:
        return await self._decode_file(self._directory.path / SPEC_FILE, JobSpec)

    async def read_environment(self) -> dict[str, str]:
        return (await self._decode_file(self._directory.environment_file, StoredEnvironment)).variables

    async def get_redactor(self) -> SecretRedactor:
        if self._redactor is None:
            self._redactor = create_redactor(await self.read_spec(), await self.read_environment())
        return self._redactor

    async def get_partial_redactor(self) -> SecretRedactor:
        """Like `get_redactor`, but skip a damaged file, so that the job can still be monitored and cancelled.

        Use it only for the daemon's own text and for text that the supervisor has masked, never for logs.
        """
        with contextlib.suppress(*READ_ERRORS):
            return await self.get_redactor()
        with contextlib.suppress(*READ_ERRORS):
            return create_redactor(await self.read_spec(), {})
        with contextlib.suppress(*READ_ERRORS):
            return SecretRedactor(await self.read_environment())
        return SecretRedactor()

    async def _decode_file[T](self, path: Path, kind: type[T]) -> T:
        try:
            return decode_json(await self._host.read_file(path), kind, where=str(path))
        except READ_ERRORS as error:
            self._store.damage.add_file(path, error, self._directory.path.name)
            raise
