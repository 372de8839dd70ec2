"""A recipe's independent planning errors are reported together, and their consequences are not."""

import pytest

from orchestrator.config.problems import ConfigError
from orchestrator.engines.errors import PlanError
from tests.support.planning import DISAGGREGATED_ROLES, make_agg_roles, make_recipe, plan_recipe

MASTER = {"name": "master", "type": "mooncake-master"}
STORE = {"name": "store", "type": "mooncake-store"}


def list_problems(**keys):
    with pytest.raises(ConfigError) as error:
        plan_recipe(make_recipe(**keys))
    return error.value.problems


def test_each_part_of_a_recipe_reports_its_errors_at_its_own_line():
    problems = list_problems(
        engine="atom",
        frontend={"type": "atomesh", "args": {"backend": "x", "vllm-kv-connector": "y"}},
        benchmark={"target_port": 80},
        extra_mount=["/no-target"],
        services=[{"name": "cache", "type": "lmcache-server", "options": {"size": 1}}, STORE],
        telemetry={"enabled": True, "collect_interval_ms": 5000},
        profiling={"type": "nsys-time"},
        sbatch_directives={"nodes": "9"},
        roles={
            "prefill": {"nodes": 1, "workers": 2, "args": {"tp": 4, "host": "h"}},
            "decode": {"nodes": 1, "workers": 2, "args": {"pipeline-parallel-size": 3}},
        },
    )

    expected = [
        *("--backend follows", "--vllm-kv-connector follows", "target_port has no service", "is not a mount"),
        *("option size of service cache", "store", "5000", "nsys-time has no span"),
        *("asks for 9", "prefill: tp follows", "prefill: host follows", "decode: pipeline-parallel-size is 3"),
    ]
    assert len(problems) == len({problem.line for problem in problems}) == len(expected)
    assert [text for text, problem in zip(expected, problems, strict=True) if text not in problem.message] == []


def test_workers_that_do_not_fit_are_still_checked():
    roles = make_agg_roles(workers=3, gpus=8, args={"dp-size": "many"})

    problems = list_problems(
        roles=roles, sbatch_directives={"nodes": "3"}, frontend={"placement": {"node": "first_decode"}}
    )

    assert [problem.message.split()[:3] for problem in problems] == [
        ["the", "frontend", "is"],
        ["agg", "worker", "2"],
        ["agg:", "dp-size", "is"],
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"engine": "tokenspeed", "frontend": {"type": "vllm-router"}}, "cannot serve tokenspeed"),
        ({"services": [MASTER | {"options": {"store_config": 1}}, STORE]}, "store_config is not a map"),
        ({"services": [{"name": "etcd", "type": "etcd", "enabled": False}]}, "register in etcd"),
        (
            {
                "engine": "vllm",
                "frontend": {"type": "llm-d", "load_balancer": "client"},
                "benchmark": {"type": "custom", "command": "true", "env": {"URLS": "$SRT_FRONTEND_URLS"}},
                "services": [
                    {
                        "name": "s",
                        "command": ["x", "{worker_http_port}"],
                        "placement": {"node": "decode", "per": "worker"},
                    }
                ],
                "roles": DISAGGREGATED_ROLES | {"decode": {"nodes": 2, "workers": 2, "args": {"connector": "typo"}}},
            },
            "neither a known name",
        ),
    ],
)
def test_one_mistake_gives_one_error(keys, message):
    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_recipe(make_recipe(**keys))
