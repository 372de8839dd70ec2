"""The errors for an invalid recipe, and the conversion of schema 1."""

import copy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipes import RecipeVariant, Rejected
from tests.support.recipes import (
    SCHEMA_1,
    SCHEMA_2,
    find_line_number,
    get_load_error,
    load_variant,
    load_variants,
    run_cli,
)


def test_all_errors_are_reported_with_the_original_key_names():
    text = (
        SCHEMA_1.replace("decode_environment", "decode_enviroment")
        .replace("prefill_workers: 1", "prefill_workers: one")
        .replace("  concurrencies: 4x8\n", "time_limit: 30\ndynamo: {hash: abc, wheel: 1.0.0}\n")
    )
    assert get_load_error(text).splitlines() == [
        "r.yaml: 5 errors",
        '  r.yaml:7: `prefill_workers` must be a whole number, not "one"',
        "  r.yaml:11: unknown key `decode_enviroment` under `backend`. Did you mean `decode_environment`?",
        "  r.yaml:18: `benchmark.concurrencies` is missing, and `sa-bench` needs it. Add it.",
        "  r.yaml:22: unknown key `time_limit`. Check its indentation: it belongs at `slurm.time_limit`.",
        "  r.yaml:23: Dynamo has more than one source. Keep one of the version, the wheel, the commit and "
        "`top_of_tree`.",
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("roles.agg.workers=1", "prefill and decode and agg workers"),
        ("roles.decode.nodes=0", "or 'colocate'"),
        ("roles.decode.nodes=colocate", "needs `gpus` on both roles"),
        ("roles.decode.engine=vllm", "not both"),
        ("benchmark.num_shots=5", "does not use `num_shots`"),
        ("benchmark.req_rate=0", "not a rate"),
        ("slurm.time_limit=4h", "not a Slurm time"),
        ("policy.max_attempts=0", "greater than or equal to 1"),
        ("policy.max_failed_share=5", "less than 1"),
        ("policy.stall=5", "Did you mean `stall_s`?"),
        ("policy.search.max_concurrency=8", "needs a goal"),
        ("health_check.extra_fatal_log_patterns=['(']", "not a regular expression"),
        ("services=[{name: a, command: [x]}, {name: a, command: [y]}]", "two services"),
        ("services=[{name: ../a, command: [x]}]", "`services[0].name` must be"),
        ("schema=3", "must be 1 or 2"),
        ("engine.failover.shadows=1", "`engine.failover` is not supported"),
        ("services=[{name: r, type: gms}]", "`services[0].type: gms` is not supported"),
    ],
)
def test_invalid_values_are_rejected(edit, message):
    assert message in get_load_error(SCHEMA_2, edit)


@pytest.mark.parametrize(
    "edit",
    [
        "enable_config_dump=true",
        "benchmark.tokenizer_mode=deepseek_v4",
        "benchmark.num_shots=5",
        "telemetry.provider=dcgm",
        "reporting.exit_code.endpoint=somewhere",
        "backend.connector=nixl",
        "backend.aggregated_environment.A=1",
    ],
)
def test_a_key_without_effect_gets_a_warning(edit):
    (warning,) = load_variant(SCHEMA_1, edit).problems
    assert warning.rule == "no-effect"


def test_schema_1_defaults_become_explicit():
    old, new = (load_variant(SCHEMA_1, unsets=["resources.gpus_per_node"]).recipe, load_variant(SCHEMA_2).recipe)
    assert (old.resources.gpus_per_node, old.observability.tachometer.enabled) == (4, False)
    assert ([service.type for service in old.services], new.services) == (["nats"], ())
    assert old.roles.decode.args["enable-metrics"] is False


def test_schema_1_keys_move():
    recipe = load_variant(
        SCHEMA_1,
        "resources.decode_nodes=0",
        "resources.prefill_workers=4",
        "infra.etcd_nats_dedicated_node=true",
        "infra.nats_max_payload_mb=32",
        "backend.kv_events_config=true",
        "backend.mooncake_kv_store.env.LEVEL=2",
        "backend.mooncake_kv_store.master_extra_args=[--fast]",
        "benchmark.client_placement=last_decode",
        "frontend.dedicated_node=true",
        "dynamo.version=0.8.1",
        "dynamo.hash=0123456",
        "telemetry.default_frequency=0.5",
    ).recipe
    decode, services = recipe.roles.decode, {service.type: service for service in recipe.services}
    assert (decode.nodes, decode.gpus, decode.kv_events, decode.env) == ("colocate", 2, True, {"LEVEL": "2"})
    assert services["etcd"].placement.node == services["nats"].placement.node == "dedicated"
    assert (services["nats"].options, services["mooncake-master"].args) == ({"max_payload_mb": 32}, ("--fast",))
    assert (recipe.benchmark.placement.node, recipe.frontend.placement.node) == ("last_decode", "dedicated")
    assert (recipe.dynamo.source.rev, recipe.dynamo.source.pypi) == ("0123456", None)
    assert recipe.telemetry.collect_interval_ms == 500


def test_flags_for_another_engine_are_refused():
    message = get_load_error(SCHEMA_1.replace("sglang_config", "vllm_config"))
    assert f"r.yaml:{find_line_number(SCHEMA_1, 'sglang_config')}: `vllm_config` would be ignored" in message


def test_early_schema_2_files_may_mix_layouts():
    mixed = SCHEMA_2.replace("engine: sglang", "backend: {type: vllm, connector: null}")
    recipe = load_variant(mixed).recipe
    assert (recipe.engine.type, recipe.engine.connector, recipe.services) == ("vllm", None, ())
    assert load_variant(SCHEMA_2, "frontend.type=sglang").recipe.frontend.type == "sglang-router"
    assert "set the same thing" in get_load_error(SCHEMA_2.replace("gpu_type: h100", "decode_nodes: 2"))


def test_the_recipe_policy_overrides_the_cluster_policy():
    cluster = ClusterConfig(policy={"max_attempts": 5, "stall_s": 60, "waive": ["a"]})
    policy = cluster.resolve_policy(load_variant(SCHEMA_2, "policy.max_attempts=3", "policy.waive=[b]").recipe)
    assert (policy.max_attempts, policy.stall_s, policy.waive, policy.repeats) == (3, 60, ("a", "b"), 1)


def iterate_key_paths(node, keys=()):
    for key, value in node.items():
        yield (*keys, key)
        if isinstance(value, dict):
            yield from iterate_key_paths(value, (*keys, key))


EXTRA_BLOCKS = {
    "infra": {"etcd_nats_dedicated_node": True, "nats_max_payload_mb": 8},
    "frontend": {"type": "dynamo", "orchestrator_placement": "head", "dedicated_node": False},
    "observability": {"enabled": True, "scrape_metrics": True, "tachometer": {"default_frequency": 1}},
    "services": [],
    "sweep": {},
    "policy": {"search": {"max_p99_ttft_ms": 1}},
}
DOCUMENTS = [yaml.safe_load(SCHEMA_1) | EXTRA_BLOCKS, yaml.safe_load(SCHEMA_2) | EXTRA_BLOCKS]
DOCUMENTS[0]["backend"] |= {"type": "sglang", "kv_events_config": True, "mooncake_kv_store": {"env": {"A": "1"}}}
DOCUMENTS.append({"base": DOCUMENTS[0], "override_a": {"name": "a"}, "zip_override_b": {"name": ["b", "c"]}})
ARBITRARY_VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    float("inf"),
    float("nan"),
    "",
    "x",
    [],
    [None],
    [[1]],
    [{}],
    {},
    {1: 2},
    {"type": []},
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data())
def test_any_value_anywhere_gives_a_recipe_or_a_message(data):
    document = copy.deepcopy(data.draw(st.sampled_from(DOCUMENTS)))
    for _ in range(2):
        *parents, last = data.draw(st.sampled_from(list(iterate_key_paths(document))))
        node = document
        for key in parents:
            node = node[key]
        node[last] = copy.deepcopy(data.draw(st.sampled_from(ARBITRARY_VALUES)))
    results = load_variants(yaml.dump(document, Dumper=yaml.CSafeDumper))
    assert results
    assert all(isinstance(r, RecipeVariant) or (isinstance(r, Rejected) and "r.yaml" in str(r.error)) for r in results)


@pytest.mark.parametrize(
    "edit", ["roles.decode.extra_args=--api-key hunter2", "environment=HF_TOKEN=hunter2", "environment.A:hunter2"]
)
def test_an_error_does_not_echo_a_possible_secret(tmp_path, edit):
    (tmp_path / "r.yaml").write_text(SCHEMA_2)
    result = run_cli("plan", tmp_path / "r.yaml", "--set", edit)
    assert result.exit_code != 0
    assert edit[:10] in result.output
    assert "hunter2" not in result.output
