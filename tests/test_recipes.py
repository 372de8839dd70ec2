"""The public API of `orchestrator.recipes`."""

import copy

import pytest
import yaml

from orchestrator import recipes
from orchestrator.config.recipes import load_text

BASE = {
    "name": "base",
    "model": {"path": "alias", "container": "image"},
    "engine": "sglang",
    "roles": {"agg": {"nodes": 1, "workers": 2, "gpus": 2, "args": {"tp": 2, "context-length": 100}}},
    "benchmark": {"type": "custom", "command": "true", "concurrencies": [1, 2]},
}
FAMILY = {
    "schema": 2,
    "base": BASE,
    "override_long": {"roles": {"agg": {"args": {"context-length": 900}}}, "benchmark": {"concurrencies": [7, 8]}},
    "zip_override_size": {
        "roles": {"agg": {"workers": [1, 2], "args": {"context-length": [1, 2]}}},
        "benchmark": {"concurrencies": [[3, 4], [5, 6]]},
    },
}


def test_variants_are_merged_named_and_selected():
    variants = recipes.generate_override_configs(FAMILY)

    assert [(selector, recipe["name"], recipe["schema"]) for selector, recipe in variants] == [
        ("override_long", "base_long", 2),
        ("zip_override_size[0]", "base_size_0", 2),
        ("zip_override_size[1]", "base_size_1", 2),
    ]
    assert recipes.generate_override_configs(FAMILY, selector="zip_override_size[1]") == variants[2:]
    assert variants[0].recipe["roles"]["agg"]["args"] == {"tp": 2, "context-length": 900}
    assert yaml.safe_load(yaml.safe_dump(variants[0].recipe)) == variants[0].recipe


@pytest.mark.parametrize(
    ("sets", "unsets"),
    [
        (["roles.agg.args.context-length=5", "name=renamed"], []),
        (["benchmark.concurrencies=[9]", 'roles.agg.env.JSON={"a": 1}'], []),
        (["benchmark.concurrencies[1]=64"], []),
        ([], ["roles.agg.args.context-length", "absent.key"]),
        ([], ["benchmark.concurrencies[0]"]),
    ],
)
def test_overrides_reach_each_variant_as_on_the_command_line(sets, unsets):
    document = copy.deepcopy(FAMILY)

    recipes.apply_overrides_to_recipe(document, recipes.parse_overrides(sets, unsets))

    actual = load_text(yaml.safe_dump(document), name="edited")
    expected = load_text(yaml.safe_dump(FAMILY), name="original", sets=sets, unsets=unsets)
    assert [each.recipe.data() for each in actual] == [each.recipe.data() for each in expected]


def test_a_resolved_recipe_has_the_clusters_defaults_and_each_steps_gpus():
    cluster = {"gpus_per_node": 4, "default_partition": "batch", "model_paths": {"alias": "/models/a"}}

    resolved = recipes.resolve_recipe(BASE, cluster)

    assert resolved.node_count == 1
    assert resolved.worker_steps == (("agg", 0, (0, 1)), ("agg", 0, (2, 3)))
    assert (resolved.recipe["model"]["path"], resolved.recipe["slurm"]["partition"]) == ("/models/a", "batch")
    assert recipes.resolve_recipe(resolved.recipe).worker_steps == resolved.worker_steps


@pytest.mark.parametrize("engine", ["sglang", "trtllm"])
def test_a_worker_that_spans_nodes_has_one_entry_for_each_node(engine):
    recipe = BASE | {"engine": engine, "roles": {"agg": {"nodes": 2, "workers": 1, "gpus": 4}}}

    assert recipes.resolve_recipe(recipe, {"gpus_per_node": 2}).worker_steps == (("agg", 0, (0, 1)), ("agg", 1, (0, 1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: recipes.resolve_recipe(BASE | {"rolse": 1}), "rolse"),
        (lambda: recipes.resolve_recipe(BASE, {"gpus_per_node": 2}), "GPU"),
        (lambda: recipes.resolve_recipe(BASE, {"gpus": 2}), "cluster: unknown key `gpus`"),
        (lambda: recipes.resolve_recipe(FAMILY), "3 variants"),
        (lambda: recipes.generate_override_configs(FAMILY, "override_lnog"), "override_long"),
        (lambda: recipes.parse_overrides(["name"]), "KEY=VALUE"),
        (lambda: recipes.apply_overrides_to_recipe(dict(BASE), recipes.parse_overrides(["name.a=1"])), "not a map"),
    ],
)
def test_bad_input_raises_a_recipe_error(call, message):
    with pytest.raises(recipes.RecipeError, match=message):
        call()
