import pytest

from orchestrator.model.plan import Step
from orchestrator.slurm.environment import filter_job_environment
from orchestrator.supervisor.deployment.step_environment import (
    build_proxy_exemptions,
    get_allocation_variables,
    translate_gpu_mask,
)


def test_slurm_options_are_dropped_and_the_jobs_placement_is_kept():
    kept = dict.fromkeys(("SLURM_CONF", "SBATCH_ACCOUNT", "SBATCH_QOS", "SLURMSERVE_HOME", "CONC"), "x")
    dropped = (
        *("SLURM_LABELIO", "SLURM_NTASKS", "SRUN_OUTPUT", "SBATCH_EXPORT", "SBATCH_CLUSTERS", "SQUEUE_USERS"),
        *("PYXIS_CONTAINER_IMAGE", "_SLURM_SPANK_OPTION_pyxis_container_image"),
    )

    assert filter_job_environment(kept | dict.fromkeys(dropped, "x")) == kept


def test_variables_that_the_site_added_reach_the_steps(monkeypatch):
    for name in ("FROM_PLUGIN", "CHANGED", "SUBMITTED", "CUDA_VISIBLE_DEVICES", "SLURM_LABELIO"):
        monkeypatch.setenv(name, "0")

    variables = get_allocation_variables({"CHANGED": "1", "SUBMITTED": "0"})

    assert {"FROM_PLUGIN", "CHANGED"} <= set(variables)
    assert {"SUBMITTED", "CUDA_VISIBLE_DEVICES", "SLURM_LABELIO"}.isdisjoint(variables)


def test_proxy_exemptions_keep_the_users_entries():
    exemptions = build_proxy_exemptions({"ALL_PROXY": "p", "no_proxy": "a, b", "NO_PROXY": "c"}, ["n1"])

    assert exemptions["no_proxy"] == exemptions["NO_PROXY"] == "a,b,c,localhost,127.0.0.1,0.0.0.0,::1,n1"
    assert build_proxy_exemptions({"http_proxy": "p", "no_proxy": "*"}, ["n1"])["NO_PROXY"] == "*"
    assert build_proxy_exemptions({"no_proxy": "a"}, ["n1"]) == {}


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_gpu_indices_become_those_of_the_allocation(variable):
    step = Step(name="s", role="agg", nodes=(0,), argv=(), log="s.out", gpus=(2, 3), env={variable: "2,3"})

    assert translate_gpu_mask(step, variable, ["1", "4", "5", "7"]).env == {variable: "5,7"}
