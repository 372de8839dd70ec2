"""The weights that each node prefetches, and the compile caches that the workers get."""

import subprocess

import pytest

from orchestrator.supervisor.deployment.compile_caches import build_cache_preamble
from tests.support.planning import make_agg_roles, make_recipe, plan_recipe

GIB = 1 << 30


def plan_role(engine="sglang", *, cluster=None, recipe=None, **role):
    return plan_recipe(make_recipe(engine=engine, roles=make_agg_roles(**role), **recipe or {}), cluster)


@pytest.mark.parametrize(
    ("engine", "args", "expected"),
    [
        ("sglang", {"speculative-draft-model-path": "org/draft"}, "@{extra_model:0}"),
        ("vllm", {"speculative-config": '{"model": "/drafts/eagle"}'}, "/shared/drafts/eagle"),
        ("trtllm", {"speculative_config": {"speculative_model_dir": "/drafts/eagle"}}, "/shared/drafts/eagle"),
        ("sglang", {"speculative-draft-model-path": "/model"}, None),
    ],
)
def test_a_draft_model_is_read_after_the_main_model(engine, args, expected):
    [prefetch] = plan_role(engine, args=args, recipe={"extra_mount": ["/shared/drafts:/drafts"]}).weight_prefetches

    assert [source.directory for source in prefetch.sources] == ["@{model}", *filter(None, [expected])]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"tp-size": 16}, [(None, 0, 1)] * 2),
        ({"tp-size": 16, "ep-size": 16}, [("experts", 0, 2), ("experts", 1, 2)]),
        ({"tp-size": 8, "pp-size": 2}, [("layers", 0, 2), ("layers", 1, 2)]),
        ({"tp-size": 16, "load-format": "fastsafetensors"}, []),
        ({"tp-size": 16, "load-format": "dummy"}, []),
    ],
)
def test_each_node_of_a_worker_reads_what_it_loads(args, expected):
    sources = [source for prefetch in plan_role(nodes=2, args=args).weight_prefetches for source in prefetch.sources]

    assert [(each.partition_by, each.partition_index, each.partition_count) for each in sources] == expected


@pytest.mark.parametrize(
    ("engine", "role", "expected_bytes"),
    [
        ("sglang", {}, 0),
        ("sglang", {"args": {"enable-hierarchical-cache": True, "hicache-size": 100}}, 800 * 10**9),
        ("sglang", {"env": {"MOONCAKE_GLOBAL_SEGMENT_SIZE": "20gb"}}, 160 * GIB),
        ("vllm", {"args": {"tensor-parallel-size": 8, "kv-offloading-size": 300}}, 300 * GIB),
        ("vllm", {"args": {"kv-transfer-config": '{"a":{"cpu_bytes_to_use_per_rank":1000}}'}}, 8000),
    ],
)
def test_host_pools_are_reserved(engine, role, expected_bytes):
    assert plan_role(engine, **role).weight_prefetches[0].reserved_bytes == expected_bytes


@pytest.mark.parametrize(
    "options", [{"engine": "mocker"}, {"recipe": {"policy": {"prefetch_weights": False, "compile_cache": False}}}]
)
def test_the_mocker_and_the_policy_turn_both_off(options):
    plan = plan_role(**options)

    assert (plan.weight_prefetches, plan.compile_caches) == ((), ())


@pytest.mark.parametrize(
    "options",
    [
        {"env": {"SGLANG_CACHE_DIR": "/mine"}},
        {"cluster": {"default_bash_preamble": "export SGLANG_CACHE_DIR=/site"}},
        {"recipe": {"extra_mount": ["/shared/cache:/root/.cache"]}},
    ],
)
def test_a_users_cache_wins_with_those_that_derive_from_it(options):
    [cache] = plan_role(**options).compile_caches

    assert {"SGLANG_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "TRITON_CACHE_DIR"}.isdisjoint(cache.variables)
    assert "TRTLLM_DG_CACHE_DIR" in cache.variables


def test_variables_that_only_appear_at_launch_win_too(tmp_path):
    plan = plan_role()
    [cache] = plan.compile_caches
    script = f"set -eu\nexport VLLM_CACHE_ROOT=/image\n{build_cache_preamble(cache)}\nenv"

    output = subprocess.check_output(["/bin/bash", "-c", script], env={"HOME": str(tmp_path)}, text=True)

    env = dict(line.split("=", 1) for line in output.splitlines())
    assert env["VLLM_CACHE_ROOT"] == "/image"
    assert "TORCHINDUCTOR_CACHE_DIR" not in env
    assert env["SGLANG_DG_CACHE_DIR"] == "/slurmserve-compile-cache/sglang/deep_gemm"
    assert not any(cache.variables.keys() & step.env.keys() for step in plan.steps)
