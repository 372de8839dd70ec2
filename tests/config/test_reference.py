"""The JSON Schema and the docs follow the models."""

import json
import re

import jsonschema_rs
import pytest
import yaml

from orchestrator.config.recipes import RecipeVariant
from orchestrator.config.reference import render_reference_page
from tests.support.recipes import SCHEMA_2, load_variants, run_cli
from tests.support.shared import CHECKOUT


def test_the_reference_page_is_current():
    hint = "run: python -m orchestrator.config.reference > docs/reference.md"
    assert (CHECKOUT / "docs/reference.md").read_text() == render_reference_page(), hint


@pytest.mark.parametrize(("directory", "options"), [("topologies", []), ("clusters", ["--cluster"])])
def test_the_schema_accepts_shipped_files_and_rejects_a_misspelled_key(directory, options):
    validator = jsonschema_rs.validator_for(json.loads(run_cli("schema", *options).stdout))
    for file in (CHECKOUT / directory).glob("*.yaml"):
        document = yaml.safe_load(file.read_text())
        validator.validate(document)
        assert not validator.is_valid(document | {"polcy": {}})


def test_the_schema_knows_types_and_required_keys():
    validator = jsonschema_rs.validator_for(json.loads(run_cli("schema").stdout))
    assert validator.is_valid(yaml.safe_load(SCHEMA_2))
    for old, new in (
        ("engine: sglang", "engine: sgl"),
        ("isl: 1024", "isl: -1"),
        ("name: new", ""),
        ("name: new", "name:"),
    ):
        assert not validator.is_valid(yaml.safe_load(SCHEMA_2.replace(old, new)))


def test_the_recipes_in_the_manual_load():
    blocks = re.findall(r"```yaml\n(schema: 2\n.*?)```", (CHECKOUT / "docs/recipes.md").read_text(), re.DOTALL)
    results = [result for block in blocks for result in load_variants(block)]
    assert len(results) > len(blocks) > 1
    assert all(isinstance(result, RecipeVariant) and not result.warnings for result in results)


def test_schema_definitions_keep_their_published_names():
    definitions = json.loads(run_cli("schema").stdout)["$defs"]
    assert {"Recipe", "Engine", "Role", "Benchmark", "Policy", "Search"} <= definitions.keys()
