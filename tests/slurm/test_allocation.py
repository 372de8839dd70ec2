"""The command lines of steps, on the lab's srun."""

import sys

import pytest

from tests.support.shared import CHECKOUT

SCRIPT = """
import os, subprocess
from orchestrator.slurm.allocation import SlurmAllocation
allocation = SlurmAllocation(None, os.environ)
for nodes in {orders}:
    argv = allocation.build_srun_argv("ranks", nodes, tasks=4, mpi="pmix")
    task = "echo $PMIX_RANK $SLURM_LOCALID $SLURMD_NODENAME"
    result = subprocess.run([*argv, "--oversubscribe", "--whole", "sh", "-c", task], text=True, capture_output=True)
    ranks = sorted(line.split() for line in result.stdout.splitlines())
    print([(int(local_id), allocation.nodes.index(host)) for _, local_id, host in ranks], result.stderr)
"""


@pytest.mark.parametrize(
    ("request_options", "orders"),
    [
        (["--nodes=3", "--ntasks-per-node=1", "--cpus-per-task=2"], [(0, 1), (2, 0)]),
        (["--nodes=1", ":", "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2"], [(2, 1)]),
    ],
    ids=["plain", "heterogeneous"],
)
def test_mpi_ranks_fill_nodes_in_the_order_given(lab, tmp_path, request_options, orders):
    """By default, Slurm puts rank 0 on the first node of its node table."""
    script, output = tmp_path / "job.py", tmp_path / "job.out"
    script.write_text(f"#!{sys.executable}{SCRIPT.format(orders=orders)}")

    lab.run_command("sbatch", "--wait", f"--output={output}", *request_options, script, cwd=CHECKOUT)

    expected = [f"{[(0, first), (1, first), (0, second), (1, second)]} " for first, second in orders]
    assert output.read_text().splitlines() == expected
