"""Recipes against a real Slurm."""

import pytest

from tests.support.lab import start_lab
from tests.support.shared import CHECKOUT

pytestmark = pytest.mark.lab

RECIPE = CHECKOUT / "topologies/lab-disagg.yaml"
PARTITIONS = "PartitionName=short Nodes=ALL MaxTime=10 MaxNodes=2\n"


@pytest.fixture(scope="module")
def partitioned_lab():
    with start_lab(3, extra_conf=PARTITIONS) as lab:
        yield lab


def collect_errors(lab, *sets):
    edits = [argument for text in sets for argument in ("--set", text)]
    findings = lab.run_json("check", RECIPE, "--cluster", "lab", *edits, check=False)
    return {finding["rule"]: finding["message"] for finding in findings if finding["severity"] == "error"}


def test_the_labs_recipe_passes_and_makes_no_job(partitioned_lab):
    result = partitioned_lab.run_cli("check", RECIPE, "--cluster", "lab")
    assert "1 variant, 0 errors, 0 warnings" in result.stdout
    assert "sbatch" not in result.stdout
    assert not partitioned_lab.list_slurm_jobs()


def test_too_few_nodes_after_exclusions(partitioned_lab):
    assert (
        "has 1 after 2 excluded"
        in collect_errors(partitioned_lab, "sbatch_directives.exclude=n[01-02]")["partition-nodes"]
    )


def test_a_partitions_limits(partitioned_lab):
    errors = collect_errors(partitioned_lab, "slurm.partition=short", "roles.decode.nodes=2", "roles.decode.workers=2")
    assert "allows a job 2" in errors["partition-nodes"]
    assert "0:10:00" in errors["partition-time"]


def test_a_directive_that_sbatch_refuses(partitioned_lab):
    assert "Invalid feature" in collect_errors(partitioned_lab, "sbatch_directives.constraint=quantum")["sbatch"]
