"""Which containers of one job another job in the same allocation may use."""

from types import SimpleNamespace

import pytest

from orchestrator.model.plan import BenchmarkPlan, BenchmarkPoint, ContainerSpec, Plan, Step
from orchestrator.model.policy import JobPolicy
from orchestrator.slurm.containers.sharing import share_containers
from orchestrator.supervisor.attempt.container_scope import scope_containers


def get_scopes(job, *, setup_script=None, files_digest="files", compile_cache=True, **worker_fields):
    """Return the `shared_as` of the worker's container and of the benchmark command's."""
    container = ContainerSpec(image="image", setup_script=setup_script)
    fields = {"nodes": (0,), "argv": ("serve",), "log": "log", "container": container}
    worker = Step(name="agg-0", role="agg", worker=0, **fields | worker_fields)
    point = BenchmarkPoint(name="point", step=Step(name="client", role="client", **fields))
    plan = Plan(
        recipe="r",
        variant="v",
        name="n",
        nodes=1,
        gpus_per_node=8,
        sbatch=(),
        model=None,
        steps=(worker,),
        workers=(),
        serving=None,
        port_counts=(0,),
        policy=JobPolicy(compile_cache=compile_cache),
        benchmark=BenchmarkPlan(type="custom", node=0, points=(point,)),
    )
    scoped = scope_containers(share_containers(plan), SimpleNamespace(job=job, attempt=1, files_digest=files_digest))
    used = [scoped.steps[-1].container.shared_as, scoped.benchmark.points[0].step.container.shared_as]
    assert {step.container.shared_as for step in scoped.steps[:-1]} == set(used), "each has its creator"
    return used


@pytest.mark.parametrize(
    ("common", "change", "is_shared"),
    [
        ({}, {"argv": ("serve", "--other"), "env": {"A": "1"}, "files_digest": "other"}, True),
        ({"compile_cache": False}, {}, False),
        ({}, {"preamble": ("pip install other",)}, False),
        ({"setup_script": "/configs/a.sh"}, {"argv": ("serve", "--other")}, True),
        ({"setup_script": "/configs/a.sh"}, {"env": {"A": "1"}}, False),
        ({"setup_script": "/configs/a.sh"}, {"files_digest": "other"}, False),
    ],
)
def test_a_container_is_shared_only_if_both_jobs_would_set_it_up_alike(common, change, is_shared):
    (worker, command), (next_worker, next_command) = get_scopes("a", **common), get_scopes("b", **common | change)

    assert (worker == next_worker) == is_shared
    assert command != next_command
