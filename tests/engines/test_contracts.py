"""The plug-in registries agree with the recipe schema, and no other package compares their names."""

import ast
from typing import get_args

import pytest

from orchestrator.config.benchmark import BenchmarkTypeName
from orchestrator.config.frontend import FRONTEND_TYPES
from orchestrator.config.roles import ENGINE_TYPES
from orchestrator.engines.registry import ENGINES
from orchestrator.frontends.registry import FRONTENDS
from orchestrator.planner.benchmarks.registry import BENCHMARK_TYPES
from tests.support.shared import CHECKOUT

# config/ holds each plug-in's recipe keys.
EXEMPT_PACKAGES = ("engines", "frontends", "config")


def test_the_engine_registry_matches_the_schema():
    assert ENGINES.keys() == ENGINE_TYPES.keys()


def test_the_frontend_registry_matches_the_schema():
    assert FRONTENDS.keys() == {name for name, schema in FRONTEND_TYPES.items() if schema.serves_workers}


def test_the_benchmark_registry_matches_the_schema():
    # The loader accepts `agentperf` only to reject it with a remedy.
    assert BENCHMARK_TYPES.keys() == set(get_args(BenchmarkTypeName)) - {"agentperf"}


def test_every_engine_has_a_frontend_and_every_frontend_an_engine():
    pairs = [(f, e) for f in FRONTENDS for e in ENGINES if FRONTENDS[f].supports_engine(ENGINES[e])]

    assert tuple(map(set, zip(*pairs, strict=True))) == (FRONTENDS.keys(), ENGINES.keys())


def find_name_comparisons(node):
    """Yield the line of each comparison or `case` with a plug-in's name, outside a check rule."""
    if isinstance(node, ast.FunctionDef) and any(
        isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("rule")
        for decorator in node.decorator_list
    ):
        return
    operands = []
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.MatchValue):
        operands = [node.value]
    values = [value for operand in operands for value in getattr(operand, "elts", [operand])]
    if any(isinstance(value, ast.Constant) and value.value in ENGINES | FRONTENDS for value in values):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from find_name_comparisons(child)


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ('worker.engine == "vllm"', True),
        ('kind not in ("other", "sglang-router")', True),
        ('(engine, setting) == ("sglang", "transfer")', True),
        ('match engine:\n    case "trtllm": pass', True),
        ('ENGINES["vllm"].name == engine', False),
        ('@rule("dp-ranks")\ndef check(role):\n    return role.engine == "vllm"', False),
    ],
)
def test_a_name_comparison_is_found(source, is_found):
    assert bool(list(find_name_comparisons(ast.parse(source)))) == is_found


def test_no_other_package_compares_a_plugins_name():
    package = CHECKOUT / "orchestrator"

    comparisons = [
        f"{path.relative_to(package)}:{line}"
        for path in sorted(package.rglob("*.py"))
        if path.relative_to(package).parts[0] not in EXEMPT_PACKAGES
        for line in find_name_comparisons(ast.parse(path.read_text()))
    ]

    assert not comparisons, f"Add an attribute to the plug-in interface instead: {comparisons}"
