"""Queries Slurm, the filesystem and the images. Results are cached, because many variants need the same ones."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from orchestrator import __version__
from orchestrator.checks.checkpoint import CheckpointInfo, read_checkpoint
from orchestrator.checks.context import MissingFact, PathStatus, SlurmFacts
from orchestrator.checks.flag_validation import PackageInspection
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.host import paths
from orchestrator.host.base import Host
from orchestrator.host.files import replace_file
from orchestrator.host.task_group import open_task_group
from orchestrator.images.errors import ImageError
from orchestrator.images.requirements import find_cached_artifacts
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.plan import Plan
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.errors import SlurmUnavailableError
from orchestrator.slurm.records import SlurmNode, SlurmPartition
lazy from orchestrator.images.inspection import INSPECTION_SCRIPT, build_inspection_arguments

_TTL_S = 30.0
_INSPECT_TIMEOUT_S = 330.0


class FactCache:
    """One instance serves a cluster, so that a whole sweep costs the Slurm controller only a few queries."""

    def __init__(self, host: Host, slurm: SlurmClient) -> None:
        self.host = host
        self._slurm = slurm
        self._entries: dict[Hashable, tuple[float, Any]] = {}
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def _cache_in_memory[T](self, key: Hashable, load: Callable[[], Awaitable[T]]) -> T:
        now = time.monotonic()
        while self._entries and now - next(iter(self._entries.values()))[0] > _TTL_S:
            del self._entries[next(iter(self._entries))]
        # A sweep's jobs are checked concurrently, and only the first should run the query.
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._entries:
                value = await load()
                self._entries[key] = (time.monotonic(), value)
            cached_value: T = self._entries[key][1]
        return cached_value

    async def _cache_on_disk[T](self, key: object, value_type: type[T], load: Callable[[], Awaitable[T]]) -> T:
        """Cache the result of `load` on the local disk. `key` must change whenever the result could."""
        name = hashlib.sha256(repr((__version__, key)).encode()).hexdigest()[:32]
        file = paths.create_home_directory(paths.get_home_directory()) / "checks" / f"{name}.json"
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(file.read_bytes(), type=value_type)
        value = await load()
        with contextlib.suppress(OSError):
            file.parent.mkdir(exist_ok=True)
            replace_file(file, msgspec.json.encode(value))
        return value

    async def get_slurm_facts(self, plan: Plan, env: Mapping[str, str]) -> SlurmFacts | MissingFact:
        async def query_cluster() -> tuple[list[SlurmPartition], list[SlurmNode]] | MissingFact:
            try:
                async with open_task_group() as group:
                    partitions = group.create_task(self._slurm.list_partitions())
                    nodes = group.create_task(self._slurm.list_nodes())
                return partitions.result(), nodes.result()
            except SlurmUnavailableError as error:
                return MissingFact(f"Slurm gives no answer here ({error.what})")

        async def try_submit() -> SlurmserveError | None:
            try:
                await self._slurm.test_submission(plan.sbatch, env=env)
            except SlurmserveError as error:
                return error
            return None

        directives = [[item for item in part.items() if item[0] != "job-name"] for part in plan.sbatch]
        sbatch_env = sorted(item for item in env.items() if item[0].startswith("SBATCH_"))
        async with open_task_group() as group:
            submit_task = group.create_task(self._cache_in_memory(repr((directives, sbatch_env)), try_submit))
            inventory = await self._cache_in_memory("inventory", query_cluster)
            if isinstance(inventory, MissingFact):
                # Otherwise each set of directives would wait again for a controller that is down.
                submit_task.cancel()
                return inventory
        return SlurmFacts(partitions=inventory[0], nodes=inventory[1], submit_error=submit_task.result())

    async def find_prepared_artifacts(
        self, plan: Plan, cluster: ClusterConfig, env: Mapping[str, str]
    ) -> PreparedArtifacts:
        """Return the images and model of `plan` that are already cached."""
        try:
            return await find_cached_artifacts(plan, cluster, host=self.host, env=env)
        except ImageError:
            return PreparedArtifacts()  # Other rules report an invalid reference or a missing file.

    async def get_path_status(self, path: str) -> PathStatus:
        target = Path(path)
        try:
            if await self.host.stat_path(target):
                return "exists"
            has_siblings = target.parent != target.parent.parent and await self.host.list_dir(target.parent)
        except OSError, ValueError:
            return "unknown"
        return "missing" if has_siblings else "unknown"

    async def get_checkpoint(self, directory: str) -> CheckpointInfo | MissingFact:
        try:
            entries = await self.host.list_dir(Path(directory))
            if not entries:
                return MissingFact(f"{directory} is empty here, and may be local to the nodes")
            return await self._cache_on_disk(
                (directory, entries), CheckpointInfo, lambda: read_checkpoint(self.host, Path(directory), entries)
            )
        except OSError, ValueError:
            return MissingFact(f"{directory} cannot be read from here")

    async def get_image_inspection(self, file: str) -> PackageInspection | MissingFact:
        async def read_inspection() -> PackageInspection | MissingFact:
            try:
                return msgspec.json.decode(await self.host.read_file(Path(file)), type=PackageInspection)
            except OSError, msgspec.DecodeError:
                return MissingFact("the image's inspection cannot be read")

        return await self._cache_in_memory(("image", file), read_inspection)

    async def get_host_inspection(
        self, cluster: ClusterConfig, env: Mapping[str, str], programs: Iterable[str]
    ) -> PackageInspection | MissingFact:
        """Inspect the first `python3` in the cluster's `path`, which runs the steps outside a container."""
        for directory in map(Path, cluster.path):
            if await self.get_path_status(str(directory / "python3")) == "exists":
                break
        else:
            return MissingFact("it runs outside a container, and no directory in the cluster's `path` has python3")
        argv = [str(directory / "python3"), "-", *build_inspection_arguments("-", sorted(programs))]
        script = INSPECTION_SCRIPT.read_bytes()

        async def run_inspection() -> PackageInspection:
            variables = {**env, **cluster.env}
            result = await self.host.run_command(argv, env=variables, stdin=script, timeout_s=_INSPECT_TIMEOUT_S)
            return msgspec.json.decode(result.stdout, type=PackageInspection)

        try:
            # Installing or removing a package changes the mtime of site-packages.
            libraries = [e.name for e in await self.host.list_dir(directory.parent / "lib") if "python3" in e.name]
            package_directories = [
                await self.host.stat_path(directory.parent / "lib" / n / "site-packages") for n in libraries
            ]
            key = (argv, script, package_directories, env.get("PYTHONPATH"), cluster.env)
            return await self._cache_in_memory(
                repr(key), lambda: self._cache_on_disk(key, PackageInspection, run_inspection)
            )
        except OSError, msgspec.DecodeError, SlurmserveError:
            return MissingFact(f"{argv[0]} could not be inspected from here")
