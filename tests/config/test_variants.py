"""Overrides, zip groups, sweeps, selectors, directories and edits."""

import pytest

from orchestrator.config.recipes import load_recipes
from orchestrator.model.errors import UsageError
from tests.support.recipes import (
    SCHEMA_1,
    SCHEMA_2,
    find_line_number,
    get_load_error,
    load_variant,
    load_variants,
    make_family,
)

FAMILY = make_family(
    SCHEMA_1,
    """\
zip_override_size:
  resources:
    decode_nodes: [2, 4]
    decode_workers: [2, 4]
  backend:
    sglang_config:
      decode:
        tp-size: [8, null]
  benchmark:
    concurrencies: [[16, 32]]
override_short:
  benchmark:
    isl: 128
override_named:
  name: mine
  backend:
    decode_environment: null
""",
)


def test_all_overrides_run_sorted_and_then_zip_groups_but_never_base():
    assert [(v.variant, v.recipe.name) for v in load_variants(FAMILY)] == [
        ("override_named", "mine"),
        ("override_short", "old_short"),
        ("zip_override_size[0]", "old_size_0"),
        ("zip_override_size[1]", "old_size_1"),
    ]


def test_merging_recurses_replaces_and_deletes():
    named, short, first, second = (variant.recipe for variant in load_variants(FAMILY))
    assert (short.benchmark.isl, short.benchmark.osl, short.roles.decode.env) == (128, 1024, {"LEVEL": "1"})
    assert named.roles.decode.env == {}
    assert (first.roles.decode.nodes, second.roles.decode.nodes) == (2, 4)
    assert first.benchmark.concurrencies == second.benchmark.concurrencies == (16, 32)
    assert first.roles.decode.args["tp-size"] == 8
    assert "tp-size" not in second.roles.decode.args


def test_lines_survive_merging_and_the_schema_1_mapping():
    variant = load_variant(FAMILY, selector="zip_override_size[0]")
    assert variant.find_line("roles", "decode", "nodes") == find_line_number(FAMILY, "decode_nodes: [2")
    assert variant.find_line("roles", "decode", "env", "LEVEL") == find_line_number(FAMILY, "LEVEL")
    assert variant.get_location("benchmark", "isl") == f"r.yaml:{find_line_number(FAMILY, 'isl: 1024')}"


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("base", ["base"]),
        ("override_short", ["override_short"]),
        ("zip_override_size", ["zip_override_size[0]", "zip_override_size[1]"]),
        ("zip_override_size[1]", ["zip_override_size[1]"]),
        ("*_s*", ["override_short", "zip_override_size[0]", "zip_override_size[1]"]),
    ],
)
def test_selectors_choose_variants(selector, expected):
    assert [variant.variant for variant in load_variants(FAMILY, selector=selector)] == expected


@pytest.mark.parametrize(
    ("text", "selector", "message"),
    [
        (FAMILY, "override_shrot", "Did you mean `override_short`?"),
        (FAMILY, "zip_override_size[2]", "indexes 0 to 1"),
        (SCHEMA_1, "override_x", "no variant `override_x`"),
        (make_family(SCHEMA_1, ""), None, "r.yaml:base"),
        (FAMILY.replace("[8, null]", "[8, 8, 8]"), "zip*", "has 2 values, and `backend.sglang_config"),
        (FAMILY.replace("[8, null]", "[]"), "zip*", "has 0 values"),
        (make_family(SCHEMA_1, "zip_override_a: {name: n}"), None, "no list to zip"),
        (FAMILY + "overide_x: {}", "base", "unknown key `overide_x` beside `base`"),
    ],
)
def test_invalid_selectors_and_zip_groups_are_rejected(text, selector, message):
    assert message in get_load_error(text, selector=selector)


def test_a_bad_variant_does_not_stop_its_siblings():
    results = load_variants(FAMILY.replace("isl: 128", "isl: many"))
    assert [type(result).__name__ for result in results] == [
        "RecipeVariant",
        "Rejected",
        "RecipeVariant",
        "RecipeVariant",
    ]


SWEEP = SCHEMA_2.replace("isl: 1024", "isl: {isl}").replace("tp-size: 8", "fast: '{fast}'") + (
    "environment: {FAST: '{fast}', NOTE: '{isl} on {node}'}\nsweep: {isl: [16, 32], fast: [true, false]}\n"
)


def test_a_sweep_is_a_product_that_keeps_types():
    variants = load_variants(SWEEP)
    assert [v.recipe.name for v in variants[:3]] == ["new_isl16_fasttrue", "new_isl16_fastfalse", "new_isl32_fasttrue"]
    last = load_variant(SWEEP, selector="sweep[3]").recipe
    assert last == variants[3].recipe
    assert (last.benchmark.isl, last.roles.decode.args) == (32, {"fast": False})
    assert last.environment == {"FAST": "false", "NOTE": "32 on {node}"}


def test_each_variants_label_selects_it():
    text = make_family(SWEEP, "override_a: {}\nzip_override_b: {benchmark: {osl: [1, 2]}}\n")
    variants = load_variants(text)
    assert len(variants) == 12
    assert [load_variant(text, selector=v.variant).recipe for v in variants] == [v.recipe for v in variants]


def test_directories_and_selectors_on_the_command_line(tmp_path):
    (tmp_path / "all/deep").mkdir(parents=True)
    (tmp_path / "all/deep/a.yml").write_text(SCHEMA_2)
    (tmp_path / "all/b:c.yaml").write_text(FAMILY)
    (tmp_path / "all/srtslurm.yaml").write_text("default_account: a")
    variants = load_recipes(["all", "all/b:c.yaml:base"], cwd=tmp_path)
    assert [v.path for v in variants] == [*["all/b:c.yaml"] * 4, "all/deep/a.yml", "all/b:c.yaml"]


def test_sets_then_unsets():
    recipe = load_variant(
        SCHEMA_2,
        "benchmark.concurrencies[1]=64",
        'roles.decode.args."a.b"=[1, x]',
        'roles.decode.args.config={"k": 1}',
        "environment.EMPTY=",
        "engine.type=vllm",
        "slurm.account=mine",
        unsets=["slurm.account", "roles.decode.args.tp-size", "no.such.key"],
    ).recipe
    assert recipe.benchmark.concurrencies == (4, 64)
    assert recipe.roles.decode.args == {"a.b": [1, "x"], "config": '{"k": 1}'}
    assert (recipe.environment, recipe.engine.type, recipe.slurm.account) == ({"EMPTY": ""}, "vllm", None)


def test_an_edit_reaches_every_variant_under_either_schemas_name():
    sets = ("roles.decode.nodes=3", "backend.sglang_config.decode.page-size=64")
    for variant in load_variants(FAMILY, *sets, unsets=["roles.decode.env.LEVEL"]):
        decode = variant.recipe.roles.decode
        assert (variant.schema, decode.nodes, decode.args["page-size"], decode.env) == (1, 3, 64, {})


def test_unsetting_an_item_takes_just_that_one():
    assert load_variant(SCHEMA_1, "extra_mount=[a:a, b:b]", unsets=["extra_mount[0]"]).recipe.extra_mount == ("b:b",)


def test_bad_edits():
    with pytest.raises(UsageError, match="KEY=VALUE"):
        load_variant(SCHEMA_2, "benchmark.isl")
    assert "`name` is not a map" in get_load_error(SCHEMA_2, "name.first=a")
    assert "has no item 2" in get_load_error(SCHEMA_2, "benchmark.concurrencies[2]=1")
    assert "Did you mean `isl`?" in get_load_error(SCHEMA_2, "benchmark.ISL=1")
