"""The allocation of the running batch script: its nodes, its time limit and its steps."""

import math
import os
import re
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import count, takewhile

from orchestrator.host.base import Host, HostUnreachableError
from orchestrator.slurm.environment import CLEAN_ENV_PREFIX
from orchestrator.slurm.hostlist import expand_hostlist

_TIME_LEFT = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)")
_NODE_ADDRESS = re.compile(r"^NodeName=(\S+).*? NodeAddr=(\S+)", re.MULTILINE)
NODE_FAILURE = re.compile(r"Node failure on (\S+)")
"""The message of `srun` when its node has failed. It then exits with status 0."""
NO_MEMORY_FOR_STEP = "Memory required by task is not available"
"""Slurm 22.05 also reports this for a node that has not yet registered with a restarted controller."""


class SlurmAllocation:
    """The running Slurm job that `env` describes. A query that times out is treated as having no output."""

    def __init__(self, host: Host, env: Mapping[str, str]) -> None:
        self._host = host
        self.job_id = env["SLURM_JOB_ID"]
        self.unique_id = f"{self.job_id}-{os.urandom(6).hex()}"
        """Identifies this job's processes and files. Two clusters on one machine can have equal job ids."""
        self.srun_path = shutil.which("srun", path=env.get("PATH"))
        """The batch script's `srun`, regardless of the PATH of a job that attaches later."""
        node_lists = (env.get(f"SLURM_JOB_NODELIST_HET_GROUP_{group}", "") for group in count())
        components = [expand_hostlist(nodes) for nodes in takewhile(bool, node_lists)]
        self._groups = {node: group for group, nodes in enumerate(components) for node in nodes}
        self.nodes = tuple(self._groups or expand_hostlist(env["SLURM_JOB_NODELIST"]))
        self.batch_node = env.get("SLURMD_NODENAME", self.nodes[0])
        self._job_ids = ",".join(
            env.get(f"SLURM_JOB_ID_HET_GROUP_{group}", self.job_id) for group in range(len(components) or 1)
        )

    def build_srun_argv(
        self,
        name: str,
        nodes: Sequence[int],
        *,
        tasks: int = 1,
        mpi: str | None = None,
        task_counts: Sequence[int] = (),
    ) -> list[str]:
        """Return the `srun` prefix of a step's command line. MPI ranks fill `nodes` in the order given.

        `task_counts` has the number of ranks on each node. By default, they are divided evenly.
        """
        names = [self.nodes[index] for index in nodes]
        tasks = max(tasks, len(names))
        tasks_per_node = max(task_counts, default=math.ceil(tasks / len(names)))
        placement = [f"--nodelist={','.join(names)}", f"--nodes={len(names)}"]
        if mpi and len(names) > 1:
            # Otherwise Slurm orders tasks by its node table, or from 26.05 by topology, whatever the list's order.
            hosts = [host for host, count in zip(names, task_counts, strict=False) for _ in range(count)]
            hosts = hosts or [names[task * len(names) // tasks] for task in range(tasks)]
            placement = [f"--nodelist={','.join(hosts)}", "--distribution=arbitrary"]
        argv = [
            "srun",
            "--overlap",
            "--export=ALL",
            f"--job-name={name}",
            *placement,
            f"--ntasks={tasks}",
            f"--ntasks-per-node={tasks_per_node}",
        ]
        if tasks > 1:
            argv.append("--kill-on-bad-exit=1")
        if mpi:
            argv.append(f"--mpi={mpi}")
        if self._groups:
            argv.append(f"--het-group={self._groups[names[0]]}")
        return argv

    async def get_node_addresses(self) -> dict[str, str]:
        """Return each node's NodeAddr, which is a host name or an IP address."""
        text = await self._run_query(["scontrol", "--oneliner", "show", "nodes", ",".join(self.nodes)], 10)
        return dict(_NODE_ADDRESS.findall(text))

    async def get_end_time(self) -> float | None:
        """Return the time at which the job's limit expires: infinity without a limit, None if the query fails."""
        queried_at = time.time()
        text = await self._run_query(["squeue", "--noheader", f"--jobs={self.job_id}", "--format=%L %e"], 30)
        if text.startswith("UNLIMITED"):
            return math.inf
        if not (match := _TIME_LEFT.match(text)):
            return None
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        end_by_limit = queried_at + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        # The limit is in whole minutes, and the end may have been set apart from it.
        end = text.split()[1]
        return min(end_by_limit, float(end)) if end.isdigit() else end_by_limit

    async def is_controller_reachable(self, timeout_s: float) -> bool:
        return "is UP" in await self._run_query(["scontrol", "ping"], timeout_s)

    async def is_preempted(self, timeout_s: float) -> bool:
        """With a GraceTime, only the steps get SIGTERM, and the job keeps running until that time expires."""
        query = ["squeue", "--noheader", f"--jobs={self._job_ids}", "--Format=PreemptTime"]
        return re.search(r"\d", await self._run_query(query, timeout_s)) is not None

    async def terminate_steps(self, names: Collection[str], *, timeout_s: float) -> None:
        """Send SIGTERM to the tasks of the named steps. A SIGTERM to `srun` itself would SIGKILL them."""
        query = ["squeue", "--noheader", "--steps", f"--jobs={self._job_ids}", "--format=%i|%j"]
        rows = (line.partition("|") for line in (await self._run_query(query, timeout_s)).splitlines())
        if ids := [step_id for step_id, _, name in rows if name in names]:
            await self._run_query(["scancel", "--signal=TERM", *ids], timeout_s)

    async def _run_query(self, argv: Sequence[str], timeout_s: float) -> str:
        try:
            return (await self._host.run_command([*CLEAN_ENV_PREFIX, *argv], timeout_s=timeout_s)).stdout
        except HostUnreachableError:
            return ""
