"""What the planner adds to the workers of every engine."""

import json
import subprocess

import pytest

from orchestrator.engines.errors import PlanError
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_agg_roles,
    make_recipe,
    parse_argv,
    plan_recipe,
    preview_recipe,
)


def test_values_become_arguments_and_are_not_shell_expanded():
    args = {"on": True, "off": False, "unset": None, "sizes": [1, 2], "a_map": {"b": [True]}, "text": "$(id); 'x'"}
    argv = index_steps(preview_recipe(make_recipe(roles=make_agg_roles(args=args))))["agg-0"].argv

    actual_flags = parse_argv(argv)
    assert (actual_flags["on"], actual_flags["sizes"], actual_flags["text"]) == ([], ["1", "2"], ["$(id); 'x'"])
    assert json.loads(actual_flags["a-map"][0]) == {"b": [True]}
    assert not {"off", "unset"} & actual_flags.keys()


def test_only_known_placeholders_expand_and_the_top_level_environment_wins():
    env = {
        "WHERE": "{node}/{node_id}",
        "JSON": '{"a": {"b": 1}}',
        "SHELL_LIKE": "${node} $HOME @{ip:99}",
        "WHO": "role",
    }
    document = make_recipe(roles=make_agg_roles(nodes=2, env=env), environment={"WHO": "recipe"})

    actual = index_steps(preview_recipe(document, env={"HOME": "/home/user"}))["agg-0-r1"].env

    assert actual.items() >= (env | {"WHERE": "n02/1", "WHO": "recipe"}).items()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"engine": "vllm", "frontend": {"type": "sglang-router"}}, "cannot serve vllm workers"),
        ({"engine": "vllm", "frontend": {"type": "vllm"}, "roles": DISAGGREGATED_ROLES}, "the recipe has 2 workers"),
        ({"benchmark": {"placement": {"node": "first_decode"}}}, "there is no decode worker"),
        ({"sbatch_directives": {"nodes": "3"}}, "the job needs 1"),
        ({"extra_mount": ["/data"]}, "is not a mount"),
        (
            {
                "roles": DISAGGREGATED_ROLES,
                "frontend": {"enable_multiple_frontends": True, "nginx_keepalive_timeout": "1s; }"},
            },
            "nginx cannot use",
        ),
    ],
)
def test_an_invalid_recipe_is_rejected_with_its_line(keys, message):
    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_recipe(make_recipe(**keys))


@pytest.mark.parametrize("path", ["/models/llama", "hf:org/llama"])
def test_a_staged_model_has_one_path_for_workers_frontend_and_clients(path):
    model = {"path": path, "stage_dir": "/raid", "container": "engine.sqsh"}
    plan = plan_recipe(make_recipe(engine="mocker", model=model, dynamo={"source": {"pypi": "1.2.1"}}))

    worker, frontend = index_steps(plan)["agg-0"], index_steps(plan)["frontend-0"]
    [model_path] = parse_argv(worker.argv)["model-path"]
    assert plan.serving.model_name == model_path
    assert {mount.target: mount.source for mount in worker.container.mounts}[model_path] == "/raid/llama"
    assert "/raid/llama" not in [mount.source for mount in frontend.container.mounts]
    assert "stage-0" in worker.after
    assert plan.images[worker.container.image].reference == "/home/user/engine.sqsh"


@pytest.mark.parametrize(
    ("health", "deadline_s"), [(None, 7200), ({"fatal_log_markers": False}, 7200), ({"max_attempts": 6}, 60)]
)
def test_bring_up_has_two_hours_unless_the_recipe_gives_a_timeout(health, deadline_s):
    assert plan_recipe(make_recipe(health_check=health)).serving.deadline_s == deadline_s


def test_workers_that_share_a_node_do_not_share_a_cache_of_remote_code():
    def list_caches(workers, **env):
        plan = preview_recipe(make_recipe(roles=make_agg_roles(workers=workers)))
        scripts = ["\n".join((*step.preamble, 'echo "$HF_MODULES_CACHE"')) for step in plan.steps if step.role == "agg"]
        return {subprocess.check_output(["/bin/bash", "-c", script], env=env, text=True).strip() for script in scripts}

    assert len(list_caches(4)) == 4
    assert list_caches(1) == {""}
    assert list_caches(4, HF_MODULES_CACHE="/patched") == {"/patched"}


@pytest.mark.parametrize(
    ("engine", "frontend", "args", "ranks"),
    [
        ("sglang", "dynamo", {"tp-size": 16, "dp-size": 16, "enable-dp-attention": True}, [0, 1]),
        ("sglang", "sglang-router", {"tp-size": 16, "attn-dp-size": 16}, [0, 1]),
        ("sglang", "sglang-router", {"tp-size": 16, "attn-dp-size": 16, "enable-metrics": False}, [0]),
        ("sglang", "dynamo", {"tp-size": 16}, [0]),
        ("vllm", "dynamo", {"data-parallel-size": 16}, [0, 1]),
        ("vllm", "dynamo", {"tensor-parallel-size": 16}, [0]),
    ],
)
def test_a_follower_has_a_metrics_url_if_it_has_data_parallel_ranks(engine, frontend, args, ranks):
    roles, benchmark = make_agg_roles(nodes=2, args=args), {"type": "custom", "command": "true"}
    plan = preview_recipe(make_recipe(engine=engine, frontend={"type": frontend}, roles=roles, benchmark=benchmark))

    steps = [step for step in plan.steps if step.role == "agg" and step.metrics_url]
    assert [step.rank for step in steps] == ranks
    client_urls = plan.benchmark.points[0].step.env["AIPERF_SERVER_METRICS_URLS"].split(",")
    assert client_urls == [step.metrics_url for step in steps]


def test_a_worker_on_part_of_a_node_gets_the_clusters_mask_variable():
    recipe = make_recipe(engine="atom", frontend={"type": "atomesh"}, roles=make_agg_roles(workers=2))

    env = index_steps(plan_recipe(recipe, {"visible_devices_env": "ROCR_VISIBLE_DEVICES"}))["agg-1"].env

    assert {name: mask for name, mask in env.items() if "VISIBLE" in name} == {"ROCR_VISIBLE_DEVICES": "4,5,6,7"}


@pytest.mark.parametrize(("frontend", "is_passed"), [("trtllm_serve", True), ("dynamo", False)])
def test_extra_args_of_trtllm_go_only_to_its_own_server(frontend, is_passed):
    roles = make_agg_roles(extra_args=["--tool_parser", "glm47"])

    plan = plan_recipe(make_recipe(engine="trtllm", frontend={"type": frontend}, roles=roles))

    assert ("--tool_parser" in index_steps(plan)["agg-0"].argv) == is_passed


def test_tracing_variables_reach_workers_and_routers_without_dynamo():
    observability = {"enabled": True, "enable_otel": True, "otel_endpoint": "http://collector:4317"}

    steps = index_steps(plan_recipe(make_recipe(frontend={"type": "sglang-router"}, observability=observability)))

    assert steps["agg-0"].env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] == "http://collector:4317"
    assert steps["frontend-0"].env["DYN_LOGGING_SPAN_EVENTS"] == "true"
