"""Encodings, common typing errors, and the limits on size and depth."""

import pytest

from orchestrator.config.recipes import load_recipes
from orchestrator.config.yaml_reader import MAX_BYTES, MAX_DEPTH
from tests.support.recipes import SCHEMA_1, SCHEMA_2, find_line_number, get_load_error, load_variant

EQUIVALENT_FORMS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "quoted numbers": lambda text: text.replace("nodes: 1", 'nodes: "1"').replace("1024", "'1024'"),
    "quoted decimals": lambda text: text.replace("isl: 1024", 'isl: "1024.00"'),
    "tab after a key": lambda text: text.replace("isl: ", "isl:\t"),
    "letter case of a choice": lambda text: text.replace("sa-bench", "SA-Bench"),
    "document markers": lambda text: f"---\n{text}---\n",
    "leading zero": lambda text: text.replace("isl: 1024", "isl: 01024"),
}


@pytest.mark.parametrize("text", [SCHEMA_1, SCHEMA_2], ids=["schema 1", "schema 2"])
@pytest.mark.parametrize("form", EQUIVALENT_FORMS)
def test_other_forms_give_the_same_recipe(tmp_path, text, form):
    (tmp_path / "r.yaml").write_bytes(EQUIVALENT_FORMS[form](text).encode())
    (variant,) = load_recipes(["r.yaml"], cwd=tmp_path)
    assert variant.recipe == load_variant(text).recipe
    assert variant.find_line("benchmark", "osl") == find_line_number(EQUIVALENT_FORMS[form](text), "osl")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("  isl", "\tisl", "tab"),
        ("isl: ", "isl:\u00a0", "no-break"),
        ("sa-bench", "\u201csa-bench\u201d", "curly quote"),
        ("  isl: 1024", "```", "code fence"),
        ("isl: 1024", "isl: *length", "anchor"),
        ("isl: 1024", "isl: !env LENGTH", "tag"),
        ("isl: 1024", "isl: yes", "whole number"),
        ("[4, 8]", "2,560", "one number or several"),
    ],
)
def test_a_form_that_cannot_be_read_gets_its_cause_and_line(old, new, cause):
    message = get_load_error(SCHEMA_2.replace(old, new))
    assert message.startswith(f"r.yaml:{find_line_number(SCHEMA_2, old)}: ")
    assert cause in message


def test_an_unreadable_file_does_not_stop_the_others(tmp_path):
    (tmp_path / "a.yaml").write_text(SCHEMA_2, encoding="utf-16")
    (tmp_path / "c.yaml").write_text(SCHEMA_2)
    utf16, absent, valid = load_recipes(["a.yaml", "b.yaml", "c.yaml"], cwd=tmp_path)
    assert "UTF-8" in str(utf16.error)
    assert "No such file" in str(absent.error)
    assert valid.recipe.name == "new"


def test_text_keys_keep_what_was_written():
    extra = """\
slurm: {time_limit: 4:00:00}
sbatch_directives: {time-min: 1:30:00, exclusive: true, requeue: false, contiguous: }
environment: {A: 0.10, B: off, C: 010, D: True, E: 2026-06-14, F: 7}
"""
    recipe = load_variant(SCHEMA_2 + extra, "dynamo.source.pypi=1.10", "benchmark.req_rate=0.5").recipe
    assert recipe.slurm.time_limit == "4:00:00"
    assert recipe.sbatch_directives == {"time-min": "1:30:00", "exclusive": "", "contiguous": ""}
    assert recipe.environment == {"A": "0.10", "B": "off", "C": "010", "D": "True", "E": "2026-06-14", "F": "7"}
    assert (recipe.dynamo.source.pypi, recipe.benchmark.req_rate) == ("1.10", "0.5")


def test_engine_maps_keep_yaml_types_and_number_keys():
    text = SCHEMA_2.replace("tp-size: 8", "{share: 0.90, fast: yes, schedule: {1: 4}}")
    assert load_variant(text).recipe.roles.decode.args == {"share": 0.9, "fast": True, "schedule": {1: 4}}


def test_a_duplicate_key_warns_with_both_lines_and_a_merge_does_not():
    text = SCHEMA_2 + "x-env: &env {A: a, B: b}\nenvironment:\n  <<: *env\n  B: first\n  B: last\n"
    variant = load_variant(text)
    assert variant.recipe.environment == {"A": "a", "B": "last"}
    (warning,) = variant.warnings
    assert warning.startswith(
        f"r.yaml:{find_line_number(text, 'last')}: `B` is also set on line {find_line_number(text, 'first')}"
    )


EXPONENTIAL_ALIASES = "x-0: &a0 [lol]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
DEEP_ALIASES = "x-0: &a0 [1]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2 * MAX_DEPTH))


@pytest.mark.parametrize(
    ("extra", "limit"),
    [
        ("#" * MAX_BYTES, "larger than 1 MiB"),
        ("x-deep: " + "[" * 400_000, "32 levels"),
        (DEEP_ALIASES, "32 levels"),
        (EXPONENTIAL_ALIASES, "4 MiB"),
        ("x-loop: &loop [*loop]", "anchor"),
        ("sweep: {" + "".join(f"p{n}: [1, 2, 3], " for n in range(40)) + "}", "10,000 variants"),
        (f"sweep: {{p: [{'x' * 100_000}]}}\nsetup_script: '{'{p}' * 100_000}'", "4 MiB"),
    ],
    ids=["size", "nesting", "nesting by aliases", "aliases", "a loop", "variants", "placeholders"],
)
def test_size_and_depth_limits(extra, limit):
    assert limit in get_load_error(SCHEMA_2 + extra)
