"""Runs Slurm's commands on a login node."""

import re
from collections.abc import Mapping, Sequence

from orchestrator.host.base import COMMAND_NOT_FOUND, CommandResult, Host, HostUnreachableError
from orchestrator.slurm import parsing, pyslurm_client
from orchestrator.slurm.environment import CLEAN_ENV_PREFIX, filter_job_environment
from orchestrator.slurm.errors import (
    NO_SLURM_HINT,
    SlurmUnavailableError,
    SubmitUnknownError,
    build_submit_error,
    find_hint,
    get_error_message,
)
from orchestrator.slurm.log import get_logger
from orchestrator.slurm.records import SlurmJob, SlurmNode, SlurmPartition

JobComponents = Sequence[Mapping[str, str]]
"""sbatch's long options without their dashes, for each component of a job. An empty value is a bare flag."""

_SQUEUE = (
    *("squeue", "--noheader", "--all", "--me", "--states=all"),
    "--Format=" + f":0{parsing.SEPARATOR},".join(parsing.SQUEUE_FIELDS) + ":0",
)
_SACCT = (
    *("sacct", "--noheader", "--allocations", "--parsable2", f"--delimiter={parsing.SEPARATOR}"),
    "--format=" + ",".join(parsing.SACCT_FIELDS),
)


class SlurmClient:
    """`env` holds the variables that Slurm's commands need on this cluster, such as SLURM_CONF.

    Unless documented otherwise, a method raises SlurmUnavailableError if Slurm does not respond.
    """

    def __init__(
        self,
        host: Host,
        env: Mapping[str, str] | None = None,
        *,
        timeout_s: float = 60.0,
        submit_timeout_s: float = 900.0,
    ) -> None:
        """`submit_timeout_s` covers a site's sbatch wrapper and the 120 s for which sbatch itself retries."""
        self._host = host
        self._env = dict(env or {})
        self._timeout_s = timeout_s
        self._submit_timeout_s = submit_timeout_s
        self._has_segment: bool | None = None
        self._may_use_pyslurm = host.is_local and pyslurm_client.is_installed()
        self._pyslurm: pyslurm_client.PyslurmClient | None = None

    async def submit_job(
        self,
        script: str,
        components: JobComponents,
        *,
        tag: str,
        name: str,
        output: str,
        cwd: str,
        env: Mapping[str, str],
    ) -> str:
        """Submit the text of a batch script with the submitter's `env`, and return the job's id.

        Raises SubmitRefusedError, SubmitLimitError or SubmitUnknownError.
        """
        generated_options = {
            "output": _escape_filename_pattern(output),
            "error": _escape_filename_pattern(output),
            "open-mode": "append",
            "chdir": cwd,
        }
        merged_components = [
            {
                "job-name": name,
                **component,
                **generated_options,
                "comment": parsing.add_comment_tag(component.get("comment", ""), tag),
            }
            for component in components
        ]
        result = await self._run_sbatch(script, merged_components, env, "--parsable", self._submit_timeout_s)
        # A site's wrapper or filter plug-in may print lines of its own.
        ids = re.findall(r"^(\d+)(?:;\S+)?$", result.stdout, re.MULTILINE)
        if result.status or not ids:
            raise build_submit_error(result)
        return str(ids[-1])

    async def test_submission(self, components: JobComponents, *, env: Mapping[str, str] | None = None) -> None:
        """Run `sbatch --test-only`, which creates no job. Raise the same errors as `submit_job`."""
        result = await self._run_sbatch("true", components, env or {}, "--test-only", self._timeout_s)
        if result.status:
            raise build_submit_error(result)

    async def list_jobs(self) -> dict[str, SlurmJob] | None:
        """Return this user's jobs by id, with one query, or None if Slurm did not respond.

        A finished job is listed for MinJobAge seconds. After that, use `get_final_state`.
        """
        try:
            if self._may_use_pyslurm and not self._pyslurm:
                self._pyslurm = pyslurm_client.PyslurmClient(self._env, await self.get_version(), self._timeout_s)
            rows = await self._pyslurm.query_rows() if self._pyslurm else None
            return parsing.parse_jobs(
                parsing.split_job_rows(await self._get_output(*_SQUEUE)) if rows is None else rows
            )
        except SlurmUnavailableError as error:
            get_logger().warning("slurm_query_failed", error=error.what)
            return None

    async def get_final_state(self, job_id: str) -> SlurmJob | None:
        """Return the job from accounting, or else from the controller. None does not prove that it never ran."""
        for query in (_SACCT, _SQUEUE):
            try:
                jobs = parsing.parse_jobs(parsing.split_job_rows(await self._get_output(*query, f"--jobs={job_id}")))
            except SlurmUnavailableError:
                continue
            if job_id in jobs:
                return jobs[job_id]
        return None

    async def cancel_jobs(self, *job_ids: str) -> None:
        """Send SIGTERM and later SIGKILL to each job. An ended or unknown job is not an error."""
        await self._get_output("scancel", "--quiet", *job_ids)

    async def set_excluded_nodes(self, job_id: str, host_lists: Sequence[str]) -> None:
        """Replace the excluded nodes of each component of a pending job. A list may be empty."""
        for offset, nodes in enumerate(host_lists):
            component = f"{job_id}+{offset}" if len(host_lists) > 1 else job_id
            await self._get_output("scontrol", "update", f"JobId={component}", f"ExcNodeList={nodes}")

    async def list_partitions(self) -> list[SlurmPartition]:
        return parsing.parse_partitions(await self._get_output("scontrol", "--all", "--oneliner", "show", "partition"))

    async def list_nodes(self) -> list[SlurmNode]:
        return parsing.parse_nodes(await self._get_output("scontrol", "--all", "--oneliner", "show", "node"))

    async def list_accounts(self) -> list[str]:
        """Return the accounts that this user may charge, the default first. Empty without accounting."""
        user = (await self._get_output("id", "-un")).strip()
        show = ("sacctmgr", "--noheader", "--parsable2", "show")
        try:
            default = await self._get_output(*show, "user", user, "format=DefaultAccount")
            allowed = await self._get_output(*show, "associations", f"user={user}", "format=Account")
        except SlurmUnavailableError:
            return []
        return list(dict.fromkeys((default + allowed).split()))

    async def get_version(self) -> str:
        """Return Slurm's version, such as `25.11.7`."""
        return (await self._get_output("squeue", "--version")).split()[-1]

    async def has_segment(self) -> bool:
        if self._has_segment is None:
            # Not every release that takes the option lists it in --help.
            result = await self._run_command("sbatch", "--segment=1", "--version", timeout_s=self._submit_timeout_s)
            self._has_segment = "unrecognized option" not in result.stderr
        return self._has_segment

    async def has_pyxis(self) -> bool:
        return "--container-image" in (await self._run_command("srun", "--help")).stdout

    async def _run_sbatch(
        self, script: str, components: JobComponents, env: Mapping[str, str], mode: str, timeout_s: float
    ) -> CommandResult:
        argv = ["sbatch"]
        for component in components:
            argv += [f"--{key}={value}" if value else f"--{key}" for key, value in component.items()]
            argv += ["--no-requeue", mode, ":"]
        try:
            return await self._host.run_command(
                argv[:-1],
                env={**filter_job_environment(env), **self._env},
                # A remote job needs the login node's HOME and PATH; a local one never gets the daemon's.
                inherit_env=not self._host.is_local,
                stdin=(script if script.startswith("#!") else f"#!/bin/sh\n{script}\n").encode(),
                timeout_s=timeout_s,
            )
        except HostUnreachableError as error:
            raise SubmitUnknownError(error.what, where=error.where, hint=error.hint) from error

    async def _run_command(self, *argv: str, timeout_s: float | None = None) -> CommandResult:
        try:
            result = await self._host.run_command(
                [*CLEAN_ENV_PREFIX, "SLURM_BITSTR_LEN=0", *argv], env=self._env, timeout_s=timeout_s or self._timeout_s
            )
        except HostUnreachableError as error:
            raise SlurmUnavailableError(f"{argv[0]} got no response: {error.what}", hint=error.hint) from error
        if result.status == COMMAND_NOT_FOUND:
            raise SlurmUnavailableError(f"{argv[0]} is not installed here", hint=NO_SLURM_HINT)
        return result

    async def _get_output(self, *argv: str) -> str:
        result = await self._run_command(*argv)
        if result.status:
            message = get_error_message(result)
            raise SlurmUnavailableError(f"{argv[0]} failed: {message}", hint=find_hint(message))
        return result.stdout


def _escape_filename_pattern(path: str) -> str:
    """sbatch expands %j and the like in a file name."""
    return path.replace("%", "%%")
