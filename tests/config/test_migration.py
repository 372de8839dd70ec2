"""`slurmserve migrate` keeps every plan."""

import pytest
import yaml

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.migration import migrate_recipe
from orchestrator.config.recipes import RecipeVariant
from orchestrator.model.records import replace
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest
from tests.config.test_variants import FAMILY
from tests.support.recipes import SCHEMA_1, SCHEMA_2, load_variants, run_cli
from tests.support.shared import get_shared_path

# It would change a schema 2 recipe that left the key out.
CLUSTER = ClusterConfig(gpus_per_node=2)
TRTLLM = SCHEMA_1.replace("  sglang_config", "  type: trtllm\n  trtllm_config").replace("tp-", "tensor_parallel_")
SWEEP = SCHEMA_1.replace("isl: 1024", "isl: '{isl}'") + "sweep: {isl: [16, 32]}\n"


def build_plans(text):
    return [replace(build_plan(v, CLUSTER, PlanRequest(env={}, cwd="/")), warnings=()) for v in load_variants(text)]


@pytest.mark.parametrize(
    "text",
    [SCHEMA_1, SCHEMA_1.replace("  gpus_per_node: 8\n", ""), TRTLLM, FAMILY, SWEEP],
    ids=["sglang", "default GPUs", "trtllm", "family", "sweep"],
)
def test_the_plan_is_identical(text):
    migrated, _ = migrate_recipe(text, "r.yaml")
    assert {variant.schema for variant in load_variants(migrated)} == {2}
    assert "backend" not in migrated
    assert build_plans(migrated) == build_plans(text)
    assert migrate_recipe(migrated, "r.yaml") == (migrated, [])


def test_real_families_and_a_sample_of_other_recipes():
    texts = [file.read_text() for file in sorted(get_shared_path("recipes/schema1").rglob("*.yaml"))]
    for index, text in enumerate(texts):
        if (index % 25 == 0 or "\nbase:" in text) and isinstance(load_variants(text)[0], RecipeVariant):
            assert build_plans(migrate_recipe(text, "r.yaml")[0]) == build_plans(text)


def test_comments_stay_with_their_keys():
    text = "# What this is.\n" + SCHEMA_1.replace('LEVEL: "1"', 'LEVEL: "#1"  # Why one.')
    migrated, _ = migrate_recipe(text, "r.yaml")
    assert migrated.startswith("# What this is.\nschema: 2\n")
    assert "      # Why one.\n      LEVEL: '#1'\n" in migrated


def test_migrate_command_prints_or_rewrites_files(tmp_path):
    for name, text in {"bad": "name: [", "new": SCHEMA_2, "old": SCHEMA_1}.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    printed = run_cli("migrate", tmp_path / "old.yaml")
    assert (printed.exit_code, yaml.safe_load(printed.stdout)["schema"]) == (0, 2)
    assert run_cli("migrate", tmp_path).exit_code == 2

    result = run_cli("migrate", "-f", tmp_path, "--in-place")
    assert (result.exit_code, "bad.yaml" in result.stderr) == (1, True)
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["name: [", SCHEMA_2, printed.stdout]
