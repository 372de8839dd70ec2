"""The examples in the pages about plans work."""

import re

import pytest
import yaml

from tests.support.planning import make_recipe, plan_recipe
from tests.support.shared import CHECKOUT


def find_example(language, fragment):
    """Return the manual's first code block in `language` that contains `fragment`."""
    text = "".join(path.read_text() for path in sorted(CHECKOUT.glob("docs/*.md")))
    return next(block for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) if fragment in block)


@pytest.mark.parametrize(
    ("fragment", "roles"),
    [
        ("host_setup:", {"host-setup", "nats", "service"}),
        ("type: custom", set()),
        ("build_command:", {"service-build"}),
    ],
)
def test_a_recipe_with_the_pages_keys_plans(fragment, roles):
    plan = plan_recipe(make_recipe(**yaml.safe_load(find_example("yaml", fragment))))

    assert {step.role for step in plan.steps} >= roles
    assert plan.benchmark.points and not plan.warnings


def test_a_launcher_can_read_a_resolved_recipe(capsys):
    exec(find_example("python", "recipes.resolve_recipe"))

    assert capsys.readouterr().out == find_example("text", "zip_override_replicas[0]")
