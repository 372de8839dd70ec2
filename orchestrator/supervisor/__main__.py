"""Entry point of the batch script: `python -m orchestrator.supervisor ATTEMPT_DIRECTORY`."""

import asyncio
import resource
import sys
from pathlib import Path

from orchestrator.model.layout import AttemptDirectory
from orchestrator.supervisor.attempt.allocation_runner import supervise_allocation
from orchestrator.supervisor.common.clock import PausingEventLoop

# sbatch and srun propagate the daemon's soft limits to every step. The usual 1,024 open files are too few for
# a large point, and systemd's 8 MiB of locked memory is too little for RDMA. The other limits are often
# lowered on a login node.
for limit in (
    *(resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_NPROC),
    *(resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU, resource.RLIMIT_FSIZE),
):
    _, hard_limit = resource.getrlimit(limit)
    resource.setrlimit(limit, (hard_limit, hard_limit))

sys.exit(
    0 if asyncio.run(supervise_allocation(AttemptDirectory(Path(sys.argv[1]))), loop_factory=PausingEventLoop) else 1
)
