"""The plans of the shipped recipes. After an intended change, update them and review the diff:

.venv/bin/python -m tests.golden.plans_test
"""

import sys
from pathlib import Path

import msgspec
import pytest
import yaml

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.recipes import load_recipes
from orchestrator.planner.planning import build_plan
from orchestrator.planner.preview import build_preview, describe_plan
from orchestrator.planner.request import PlanRequest
from tests.support.shared import CHECKOUT

GOLDEN_DIRECTORY = Path(__file__).with_name("plans")
CLUSTER_BY_RECIPE = {
    "dsv4-b300": "b300",
    "dsv4-gb300": "gb300",
    "dsv4-h100": "h100",
    "glm5-b200": "b200",
    "glm5.2-gb300": "gb300",
    "lab-disagg": "lab",
}
ENV = {"HOME": "/home/user"}


def render_plan(recipe):
    """The `plan --json` object of the recipe's first variant, as YAML."""
    cluster = load_cluster(f"clusters/{CLUSTER_BY_RECIPE[recipe]}.yaml", cwd=CHECKOUT, env=ENV)
    variant = next(iter(load_recipes([f"topologies/{recipe}.yaml"], cwd=CHECKOUT)))
    plan = build_preview(build_plan(variant, cluster, PlanRequest(env=ENV, cwd="/home/user")), ENV)
    text = msgspec.json.encode(describe_plan(plan)).decode()
    text = text.replace(sys.executable, "/venv/bin/python").replace(str(CHECKOUT), "/checkout")
    return yaml.safe_dump(msgspec.json.decode(text), sort_keys=False, default_flow_style=None, width=110)


@pytest.mark.parametrize("recipe", CLUSTER_BY_RECIPE)
def test_a_shipped_recipe_has_its_golden_plan(recipe):
    expected = (GOLDEN_DIRECTORY / f"{recipe}.yaml").read_text()
    assert render_plan(recipe).splitlines() == expected.splitlines(), __doc__


if __name__ == "__main__":
    GOLDEN_DIRECTORY.mkdir(exist_ok=True)
    for name in CLUSTER_BY_RECIPE:
        (GOLDEN_DIRECTORY / f"{name}.yaml").write_text(render_plan(name))
