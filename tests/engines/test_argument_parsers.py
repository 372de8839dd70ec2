"""Planned command lines through the engines' own argument parsers."""

import json
import os
import subprocess

import pytest

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipes import load_recipes
from orchestrator.lab.engines import LAB_ENGINES
from orchestrator.planner.planning import build_plans
from orchestrator.planner.preview import build_preview
from orchestrator.planner.request import PlanRequest
from tests.support import real_parser
from tests.support.lab import install_engine
from tests.support.planning import DISAGGREGATED_ROLES, make_recipe, preview_recipe
from tests.support.shared import CHECKOUT

# The timeout covers the engine's first install.
pytestmark = pytest.mark.timeout(1200)
each_engine = pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=pytest.mark.opt_in)])


def make_two_node_roles(**args):
    return {name: {"nodes": 2, "workers": 1, "args": args, "kv_events": True} for name in DISAGGREGATED_ROLES}


# Since the release that the families pin. It would hide every other complaint.
RENAMED_FLAGS = {"--cuda-graph-max-bs": "--cuda-graph-max-bs-decode"}
MOONCAKE = [{"name": "master", "type": "mooncake-master"}]
LAYOUTS_BY_ENGINE = {
    "sglang": [
        {"roles": DISAGGREGATED_ROLES},
        {"roles": make_two_node_roles(tp_size=16, dp_size=16, enable_dp_attention=True)},
        {"roles": make_two_node_roles(tp_size=16), "frontend": {"type": "sglang-router"}},
        {"frontend": {"type": "sglang"}},
    ],
    "vllm": [
        {"roles": DISAGGREGATED_ROLES, "services": MOONCAKE},
        {"roles": make_two_node_roles(tensor_parallel_size=16)},
        {"roles": make_two_node_roles(data_parallel_size=4, tensor_parallel_size=4)},
        {"roles": make_two_node_roles(data_parallel_size=1, tensor_parallel_size=16)},
        {"roles": make_two_node_roles(data_parallel_size=16), "engine": {"type": "vllm", "dp_launch_mode": "per_gpu"}},
        {"roles": DISAGGREGATED_ROLES, "engine": {"type": "vllm", "connector": "lmcache"}},
        {"roles": {"agg": make_two_node_roles(tensor_parallel_size=16)["decode"]}, "frontend": {"type": "vllm"}},
    ],
}


def list_parser_errors(engine, plans, directory):
    """Return the parser's error, or None, for each worker's command line."""
    commands = [
        [RENAMED_FLAGS.get(argument, argument) for argument in step.argv[1 if step.argv[0] == "vllm" else 2 :]]
        for plan in plans
        for step in plan.steps
        if step.worker is not None and plan.workers[0].engine == engine
    ]
    (directory / "lines.json").write_text(json.dumps([*commands, [*commands[0], "--no-such-flag"]]))
    # With -P, the script's neighbours cannot shadow the engine's imports.
    argv = [install_engine(engine) / "python", "-P", real_parser.__file__, directory / "lines.json"]
    result = subprocess.run(argv, env=os.environ | LAB_ENGINES[engine].variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *errors, control_error = json.loads(result.stdout.splitlines()[-1])
    assert control_error
    return errors


@each_engine
def test_the_engines_parser_takes_every_layouts_command_line(engine, tmp_path):
    plans = [preview_recipe(make_recipe(**{"engine": engine, **layout})) for layout in LAYOUTS_BY_ENGINE[engine]]

    assert set(list_parser_errors(engine, plans, tmp_path)) == {None}


@each_engine
@pytest.mark.slow
def test_in_the_families_it_refuses_no_generated_flag(engine, tmp_path):
    """The families pin other releases, so the parser may refuse a flag of theirs."""
    variants = list(load_recipes(["topologies"], cwd=CHECKOUT))
    plans = [
        build_preview(plan, {})
        for plan in build_plans(variants, ClusterConfig(gpus_per_node=8), PlanRequest(env={}, cwd="/"))
    ]
    recipe_flags = {
        f"--{flag}"
        for variant in variants
        for role in variant.recipe.roles.get_present().values()
        for flag in role.args
    }

    errors = list_parser_errors(engine, plans, tmp_path)

    print(f"{errors.count(None)} of {len(errors)} accepted; the rest: {set(errors) - {None}}")
    for error in filter(None, errors):
        named_flags = {
            argument.rstrip(":") for argument in error.partition(" could match")[0].split() if argument.startswith("--")
        }
        assert named_flags and named_flags <= recipe_flags, error
