"""The recorded inputs of a job, and their comparison."""

import hashlib
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from orchestrator.model.codec import FORMAT

PLAN_INPUT = "the deployment's plan"
_MAX_NAMED_DIFFERENCES = 3


def compute_digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:24]


class InputDigest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    digest: str = ""
    changed_at_ns: int = 0
    """The latest ctime of its files. It reveals an edit that was reverted."""
    newest_file: str = ""
    """In a directory, the file that has that ctime."""
    problem: str = ""
    """Why it cannot be compared, as a predicate: `has more than 250,000 entries`."""
    is_oversized: bool = False
    may_be_output: bool = False
    """A file that a command seems to write. It is an input unless the job did write it."""


class JobInputs(Struct, frozen=True, kw_only=True):
    """Each input is keyed by its name in messages: `variable NCCL_ALGO`, `/data/set.jsonl`."""

    format: int = FORMAT
    deployment: dict[str, InputDigest]
    benchmark: dict[str, InputDigest]
    waivers: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """Paths that a command names and that the job created or wrote. They are not compared."""
    verified_attempt: int = 0
    """The inputs were compared again after each attempt up to this one."""
    problem: str = ""
    """Why the job's points cannot be attributed to these inputs."""

    @property
    def entries(self) -> dict[str, InputDigest]:
        return self.benchmark | self.deployment

    @property
    def fingerprint(self) -> str | None:
        """Equal for jobs that may share a bring-up. None when the deployment cannot be compared.

        It covers the change times, since workers may have loaded an edit that has been reverted since.
        """
        if describe_problems(self.deployment):
            return None
        return compute_digest({key: (entry.digest, entry.changed_at_ns) for key, entry in self.deployment.items()})

    @property
    def files_digest(self) -> str | None:
        """`fingerprint` without the plan, so it is equal for variants that differ only in flags or topology."""
        deployment = {key: entry for key, entry in self.deployment.items() if key != PLAN_INPUT}
        return JobInputs(deployment=deployment, benchmark={}).fingerprint


def describe_problems(entries: Mapping[str, InputDigest]) -> str:
    """Describe the `entries` that cannot be compared. The result is empty if there are none."""
    problems = [f"{key} {entry.problem}" for key, entry in entries.items() if entry.problem]
    return f"{_abbreviate_clauses(problems)} (policy.ignored_inputs excludes a path)" if problems else ""


def describe_changes(
    before: Mapping[str, InputDigest], after: Mapping[str, InputDigest], *, compare_times: bool = False
) -> str:
    """Name the entries that differ, without their values. The result is empty if none differs."""
    changes = []
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key), after.get(key)
        if old is None or new is None:
            changes.append(f"{key} was {'added' if old is None else 'removed'}")
        elif old.digest != new.digest or (compare_times and old.changed_at_ns != new.changed_at_ns):
            is_newer = new.newest_file and new.changed_at_ns > old.changed_at_ns
            verb = "was rewritten" if old.digest == new.digest else "has changed"
            changes.append(f"{key} {verb}" + (f" (last written: {new.newest_file})" if is_newer else ""))
    return _abbreviate_clauses(changes)


def describe_difference(earlier: JobInputs | None, current: JobInputs) -> str:
    """Return why points measured with `earlier` are invalid for `current`, or an empty string."""
    if earlier is None:
        return "the earlier inputs were not recorded"
    before, after = (
        {
            key: entry
            for key, entry in inputs.entries.items()
            # What the job writes is known only after its first attempt.
            if key not in earlier.outputs and (earlier.verified_attempt or not entry.may_be_output)
        }
        for inputs in (earlier, current)
    )
    waivers = [f"{rule} is no longer waived" for rule in earlier.waivers if rule not in current.waivers]
    return (
        describe_problems(after)
        or describe_problems(before)
        or describe_changes(before, after)
        or earlier.problem
        or _abbreviate_clauses(waivers)
    )


def _abbreviate_clauses(clauses: list[str]) -> str:
    omitted_count = len(clauses) - _MAX_NAMED_DIFFERENCES
    return ", ".join(clauses[:_MAX_NAMED_DIFFERENCES]) + (f", and {omitted_count} more" * (omitted_count > 0))
