"""Keys that have no effect given a recipe's other settings, and keys that a recipe may omit."""

import pytest

from orchestrator.config.field_schema import get_field_schemas
from orchestrator.config.roles import ENGINE_TYPES, EngineConfig, EngineSchema
from tests.support.recipes import SCHEMA_1, SCHEMA_2, find_line_number, get_load_error, load_variant, load_variants

AGG = ["roles.prefill=null", "roles.decode=null", "roles.agg.workers=1"]
ETCD = ["services=[{name: etcd, type: etcd}]"]


@pytest.mark.parametrize(
    ("setting", "edit"),
    [
        ([], "frontend.ctx_router.type=kv"),
        ([], "dynamo.sidecar_port=5"),
        ([], "engine.mooncake_protocol=tcp"),
        ([], "observability.enable_otel=true"),
        ([], "observability.nsys.capture_window=all"),
        ([], "telemetry.cpu_power.source=acpi"),
        ([], "profiling.prefill.start_step=1"),
        (["engine=tokenspeed"], "roles.decode.kv_events=true"),
        (["engine=vllm"], "engine.vllm_serve_binary=other"),
        (["engine=vllm", "frontend.type=vllm", *AGG], "engine.connector=lmcache"),
        (["frontend.type=sglang", *AGG], "frontend.args.policy=random"),
        (ETCD, "services[0].critical=false"),
        (["services=[{name: own, command: [run]}]"], "services[0].readiness.timeout_seconds=5"),
    ],
)
def test_an_unused_key_gets_a_warning(setting, edit):
    assert load_variant(SCHEMA_2, *setting).problems == ()
    (warning,) = load_variant(SCHEMA_2, *setting, edit).problems
    assert warning.rule == "no-effect"


def test_observability_warns_about_nsight_only_in_schema_2():
    (warning,) = load_variant(SCHEMA_2, "observability.enabled=true").problems
    assert "no Nsight capture" in warning.message
    assert load_variant(SCHEMA_2, "observability.enabled=true", "observability.nsys.enabled=false").problems == ()
    assert load_variant(SCHEMA_1, "observability.enabled=true").problems == ()


def test_the_warning_has_the_keys_line():
    text = SCHEMA_2 + "frontend:\n  type: dynamo\n  gen_router: {type: kv}\n"
    assert load_variant(text).problems[0].line == find_line_number(text, "gen_router")


def test_kv_events_for_roles_that_the_recipe_lacks():
    text = SCHEMA_1[: SCHEMA_1.index("  prefill_nodes")] + "  agg_workers: 1\n"
    (warning,) = load_variant(text, "backend.kv_events_config=true").problems
    assert warning.fix == "Write `{aggregated: true}`."


def test_disabled_blocks_are_not_rejected():
    ray = "services=[{name: ray, type: ray, enabled: false}]"
    nsys = ["observability.nsys.enabled=false", "observability.nsys.cpu_sampling=none"]
    assert load_variant(SCHEMA_2, ray, *nsys).problems == ()


def test_empty_text_is_unset_and_agg_has_one_node():
    recipe = load_variant(SCHEMA_2, *AGG, "setup_script=''", "slurm.time_limit=''").recipe
    assert (recipe.setup_script, recipe.slurm.time_limit, recipe.roles.agg.nodes) == (None, None, 1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("dynamo.sidecar_port=0", "greater than"),
        ("roles.decode.restart.backoff_seconds=-1", "greater than or equal to 0"),
        ("services=[{name: m, type: mooncake-master, start: after_frontend}]", "need Mooncake's master"),
    ],
)
def test_unsupported_values_are_rejected(edit, message):
    assert message in get_load_error(SCHEMA_2, "engine=vllm", edit)


def test_a_nul_character_is_rejected():
    assert "NUL character" in get_load_error(SCHEMA_2 + 'environment: {A: "a\\0b"}\n')


def test_a_sweep_may_repeat_one_run():
    points = load_variants(SCHEMA_2 + "sweep: {run: [1, 2]}\n")
    assert [point.recipe.name for point in points] == ["new_run1", "new_run2"]
    assert "repeats one run" in points[0].warnings[0]


def test_an_engine_needs_only_its_table_entry(monkeypatch):
    assert "must be" in get_load_error(SCHEMA_2, "engine=toy")
    monkeypatch.setitem(ENGINE_TYPES, "toy", EngineSchema(keys=("block_size",)))

    variant = load_variant(SCHEMA_2, "engine=toy", "engine.block_size=16", "engine.num_workers=2")
    schema_1_variant = load_variant(SCHEMA_1.replace("sglang_config", "toy_config"), "backend.type=toy")

    assert (variant.recipe.engine.type, variant.recipe.engine.block_size) == ("toy", 16)
    assert [problem.message for problem in variant.problems] == ["the toy engine does not use `num_workers`"]
    assert schema_1_variant.recipe.roles.decode.args == {"tp-size": 8}


def test_every_engine_key_belongs_to_an_engine():
    keys = {key for engine in ENGINE_TYPES.values() for key in engine.keys}
    assert keys == get_field_schemas(EngineConfig).keys() - {"type"}
