"""The nodes that are excluded from new Slurm jobs. The list is stored in the job store."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from orchestrator.daemon.storage.damage_registry import DamageRegistry
from orchestrator.host.base import Host
from orchestrator.model.codec import FORMAT, FormatError, decode_json, encode_json
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.job import Quarantined
from orchestrator.slurm.hostlist import expand_hostlist

DEFAULT_DURATION_S = 6 * 3600.0
_MAX_PARTITION_FRACTION = 0.25
_HOST_LIST = re.compile(r"(?:[\w.-]+(?:\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\][\w.-]*)?(?:,|\Z))+", re.ASCII)
_MAX_HOST_LIST_LENGTH = 4096
_MAX_NODE_COUNT = 100_000


def parse_host_lists(host_lists: Sequence[str]) -> list[str]:
    """Validate and expand host lists from a user."""
    text = ",".join(host_lists)
    if host_lists and (len(text) > _MAX_HOST_LIST_LENGTH or not _HOST_LIST.fullmatch(text)):
        raise UsageError(f"{text[:80]!r} is not a node or a list of nodes", hint="Write n01, or n[01-04,07].")
    ranges = re.findall(r"(?<=[\[,])(\d+)-(\d+)(?=[\],])", text)
    if sum(abs(int(last) - int(first)) for first, last in ranges) > _MAX_NODE_COUNT:
        raise UsageError(f"the list names more than {_MAX_NODE_COUNT:,} nodes")
    return list(dict.fromkeys(expand_hostlist(text)))


def select_quarantined(host_lists: Sequence[str], entries: Sequence[Quarantined], cluster: str | None) -> set[str]:
    """Return the nodes of `entries` in `host_lists`. Raises for a name that matches no entry, or several."""
    parse_host_lists(host_lists)
    quarantined = {entry.node for entry in entries}
    selected: set[str] = set()
    # A range has to match only one node.
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", ",".join(host_lists)):
        if not (matches := quarantined.intersection(expand_hostlist(item))):
            message = f"{item!r} is not quarantined" + (f" in cluster {cluster}" if cluster else "")
            raise NotFoundError(message, hint="`slurmserve nodes` lists the nodes that are.")
        selected |= matches
    for node in sorted(selected):
        if len(clusters := [entry.cluster for entry in entries if entry.node == node]) > 1:
            raise UsageError(
                f"{node} is quarantined in several clusters: {', '.join(sorted(clusters))}",
                hint="Choose one with --cluster. Where two have the same name, give the profile's path.",
            )
    return selected


class QuarantineSelection(NamedTuple):
    nodes: tuple[str, ...]
    skip_reason: str = ""
    """Why other suspects were not selected."""


def select_faulty_nodes(
    suspects: Sequence[str], *, allocated: Collection[str], partition: Collection[str], entries: Sequence[Quarantined]
) -> QuarantineSelection:
    """Select the `suspects` to quarantine after a failure on the nodes `allocated`, given the current `entries`."""
    candidates = [node for node in suspects if node in allocated and all(entry.node != node for entry in entries)]
    if len(allocated) > 1 and set(allocated) <= set(suspects):
        return QuarantineSelection((), "every node of the job shows the fault, which points at the configuration")
    cap = max(1, int(len(partition) * _MAX_PARTITION_FRACTION))
    free_slots = max(0, cap - sum(entry.job is not None and entry.node in partition for entry in entries))
    skip_reason = f"the partition's cap of {cap} is reached" if len(candidates) > free_slots else ""
    return QuarantineSelection(tuple(candidates[:free_slots]), skip_reason)


class _QuarantineFile(Struct, kw_only=True):
    format: int = FORMAT
    nodes: list[Quarantined]


def _recover_entries(data: bytes) -> list[Quarantined]:
    """Return the entries of a damaged file that are valid JSON objects, allowing for a trailing comma."""
    entries = []
    for text in re.findall(rb'\{(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}', data):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            entries.append(msgspec.json.decode(re.sub(rb",\s*\}\Z", b"}", text), type=Quarantined))
    return entries


class NodeQuarantine:
    def __init__(self, host: Host, directory: Path, damage: DamageRegistry) -> None:
        self._host = host
        self._damage = damage
        self._file = directory / "quarantine.json"
        self._entries: list[Quarantined] = []
        self._write_lock = asyncio.Lock()
        self.has_unsaved_changes = False

    async def load_entries(self) -> None:
        try:
            data = await self._host.read_file(self._file)
        except FileNotFoundError:
            return
        try:
            self._entries = decode_json(data, _QuarantineFile).nodes
        except FormatError as error:
            self._damage.add_file(self._file, error)
            self._entries = _recover_entries(data)
        else:
            self._damage.discard_file(self._file)

    async def reload_if_damaged(self) -> None:
        async with self._write_lock:
            if self._file in self._damage and not self.has_unsaved_changes:
                await self.load_entries()

    def list_entries(self, cluster: str | None = None) -> list[Quarantined]:
        now = time.time()
        return [entry for entry in self._entries if entry.until > now and cluster in (None, entry.cluster)]

    def add_nodes(
        self, nodes: Sequence[str], *, cluster: str, reason: str, job: str | None = None, for_s: float | None = None
    ) -> list[Quarantined]:
        now = time.time()
        until = now + (DEFAULT_DURATION_S if for_s is None else for_s)
        added = [Quarantined(node=n, cluster=cluster, reason=reason, job=job, since=now, until=until) for n in nodes]
        self._entries = [e for e in self.list_entries() if e.cluster != cluster or e.node not in nodes] + added
        self.has_unsaved_changes |= bool(added)
        return added

    def remove_entries(self, predicate: Callable[[Quarantined], bool]) -> list[Quarantined]:
        removed = list(filter(predicate, self.list_entries()))
        self._entries = [entry for entry in self.list_entries() if entry not in removed]
        self.has_unsaved_changes |= bool(removed)
        return removed

    async def save(self) -> None:
        async with self._write_lock:
            await self._damage.back_up(self._file)
            await self._host.write_file(self._file, encode_json(_QuarantineFile(nodes=self.list_entries())))
            self.has_unsaved_changes = False
