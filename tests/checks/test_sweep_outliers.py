"""Variants that differ from all others of their curve."""

import pytest

from tests.support.recipes import SCHEMA_2, CheckRun, check_recipe, find_line_number, make_family, run_cli


def make_curve(change):
    overrides = "".join(f"override_c{n}: {{benchmark: {{concurrencies: [{n}]}}}}\n" for n in (1, 2, 3))
    return make_family(SCHEMA_2, f"{overrides}override_odd:\n  {change}\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("benchmark: {num_warmup_mult: 10}", "`benchmark.num_warmup_mult` is `10` here, and `2` in the 3 other"),
        ("model: {container: 'engine:2'}", "`model.container` is `engine:2` here"),
        ("roles: {decode: {env: {EFFORT: high}}}", "`roles.decode.env.EFFORT` is `high` here, and unset"),
        ("environment: {HF_TOKEN: hf_planted}", "`environment.HF_TOKEN` is a secret here"),
    ],
)
def test_the_variant_that_differs_is_reported(tmp_path, change, message):
    (finding,) = check_recipe(tmp_path, text=make_curve(change)).findings
    assert (finding["variant"], finding["line"]) == ("override_odd", find_line_number(make_curve(change), change))
    assert finding["message"].startswith(message)


@pytest.mark.parametrize(
    "change",
    [
        "benchmark: {isl: 8192, num_warmup_mult: 10}",
        "roles: {decode: {env: {A: '1'}, args: {dp-size: 8, enable-dp-attention: true}}}",
    ],
    ids=["another workload", "another kind of parallelism"],
)
def test_variants_of_another_curve_are_not_compared(tmp_path, change):
    assert check_recipe(tmp_path, text=make_curve(change)).findings == []


def test_the_files_of_a_directory_are_compared(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.yaml").write_text(SCHEMA_2 + "  num_warmup_mult: 1\n" * (name == "b"))
    assert CheckRun(tmp_path).get_finding("odd-sibling")["recipe"] == f"{tmp_path}/b.yaml"
    assert run_cli("check", tmp_path).stdout.startswith(f"{tmp_path}/b.yaml:23: warning: ")


def test_a_note_that_a_whole_sweep_has_is_printed_once(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.yaml").write_text(SCHEMA_2)
    arguments = ("check", tmp_path, "--set", "environment.SGLANG_SIMULATE_ACC_LEN=2.5")

    text = run_cli(*arguments).stdout

    assert text.count(": note: ") == 1 and "2 more variants have this note" in text
    assert run_cli(*arguments, "--json").stdout.count('"synthetic-acceptance"') == 3
