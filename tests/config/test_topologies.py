"""The recipes and clusters that ship."""

import os

import pytest

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.recipes import load_recipes
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest
from tests.support.shared import CHECKOUT, get_shared_path

FAMILIES = {"glm5.2-gb300": 17, "dsv4-gb300": 15, "glm5-b200": 9, "dsv4-b300": 2, "dsv4-h100": 9}


def build_plans(target, cluster):
    cluster_config = load_cluster(str(cluster), cwd=CHECKOUT, env=os.environ)
    return [
        build_plan(v, cluster_config, PlanRequest(env={}, cwd="/")) for v in load_recipes([str(target)], cwd=CHECKOUT)
    ]


def parse_flags(argv):
    """Return the last occurrence of each flag, sorted by name."""
    values_by_flag, name = {}, ""
    for argument in argv:
        if argument.startswith("--"):
            name = argument
            values_by_flag[name] = []
        else:
            values_by_flag.setdefault(name, []).append(argument)
    return sorted(values_by_flag.items())


def describe_execution(planned):
    """Describe the plan without its job name, image names and excluded nodes."""
    steps = [*planned.steps, *(point.step for point in planned.benchmark.points if point.step)]
    return repr(
        (
            [
                sorted(item for item in part.items() if item[0] not in ("job-name", "exclude"))
                for part in planned.sbatch
            ],
            [
                (s.name, s.nodes, s.gpus, parse_flags(s.argv), sorted(s.env.items()), sorted(s.srun_options.items()))
                for s in steps
            ],
            [(point.load, point.result_file) for point in planned.benchmark.points],
            [image.dynamo for image in planned.images.values()],
            (planned.model, planned.serving, planned.files),
        )
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_plans_on_its_cluster(family):
    planned = build_plans(f"topologies/{family}.yaml", family.rpartition("-")[2])
    assert max(each.nodes for each in planned) == FAMILIES[family]
    assert all(each.model.source.startswith("hf:") and not each.warnings for each in planned)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_variants_plan_like_the_originals(family):
    cluster = get_shared_path("recipes/cluster.yaml")
    shipped = build_plans(f"topologies/{family}.yaml", cluster)
    originals = build_plans(get_shared_path("recipes/families", family), cluster)
    assert sorted(map(describe_execution, shipped)) == sorted(map(describe_execution, originals))


def test_the_labs_recipe_needs_no_image_and_no_weights():
    (planned,) = build_plans("topologies/lab-disagg.yaml", "lab")
    assert {step.role for step in planned.steps} == {"etcd", "nats", "prefill", "decode", "frontend"}
    assert (planned.images, planned.model.weights, planned.nodes) == ({}, False, 2)
