"""What becomes of a recipe's placeholders, and the lines that the planner's warnings name."""

import pytest

from tests.support.planning import index_steps, make_recipe, preview_recipe
from tests.support.recipes import SCHEMA_2, check_recipe, find_line_number


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ('{{"on": "{node}"}}', '{"on": "n01"}'),
        ('{"a": {"b": "{node}"}}', '{"a": {"b": "n01"}}'),
        ("{{node}}-{{{node}}}", "{node}-{n01}"),
        ("${node}/{other}", "${node}/{other}"),
    ],
)
def test_braces_in_a_workers_variable(template, value):
    assert index_steps(preview_recipe(make_recipe(environment={"A": template})))["agg-0"].env["A"] == value


@pytest.mark.parametrize(("kind", "step"), [("etcd",) * 2, ("nats",) * 2, ("mooncake-master", "mooncake")])
def test_typed_services_have_placeholders_too(kind, step):
    service = {"name": kind, "type": kind, "args": ["--at={node_ip}"], "env": {"HEAD": "{head_node}"}}
    plan = index_steps(preview_recipe(make_recipe(services=[service])))[step]
    assert (plan.argv[-1], plan.env["HEAD"]) == ("--at=10.0.0.1", "n01")


@pytest.mark.parametrize(
    ("added", "fragment"),
    [
        ("frontend:\n  placement:\n    node: first_decode\n", "first_decode"),
        ("environment:\n  A: b\n  DYN_SYSTEM_PORT: '8000'\n", "DYN_SYSTEM_PORT"),
        ("services:\n  - name: processes\n    type: process-exporter\n    args: [-threads]\n", "-threads"),
    ],
)
def test_a_warning_names_its_line(tmp_path, added, fragment):
    finding = check_recipe(tmp_path, text=SCHEMA_2 + added).get_finding("plan")
    assert (finding["severity"], finding["line"]) == ("warning", find_line_number(SCHEMA_2 + added, fragment))
    assert "r.yaml" not in finding["message"]
