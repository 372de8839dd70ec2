"""Real recipes: those that failed get their finding, and those that people run get no error."""

import re

import pytest

from orchestrator.checks.declarative_rules import load_declarative_rules
from orchestrator.checks.runner import RULES
from orchestrator.host.local import LocalHost
from tests.support.recipes import CheckRun, write_checkpoint
from tests.support.shared import CHECKOUT, get_shared_path

# A shared expert that TP8 splits into whole blocks, and TP16 does not.
WIDE_MOE = {
    "num_attention_heads": 128,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "moe_intermediate_size": 3072,
    "quantization_config": {"weight_block_size": [128, 128]},
}


def check_shared_recipes(*parts, options=()):
    cluster = get_shared_path("recipes/cluster.yaml")
    return CheckRun(get_shared_path("recipes", *parts), "--cluster", cluster, *options)


@pytest.mark.parametrize(
    ("name", "edit", "rules"),
    [
        ("F05-tp8-dp2", "backend.dp_launch_mode=per_gpu", {("dp-ranks", "error")}),
        ("F05-tp8-dp2", "name=as-it-is", {("dp-ranks", "warning")}),
        ("F07-tp16-quant-blocks", "model.path={model}", {("quant-blocks", "error")}),
        ("F08-deepep-nvfp4-prefill", "name=as-it-is", {("deepep-nvfp4-prefill", "error")}),
        ("F11-F46-two-nodes-no-mnnvl", "name=as-it-is", {("mnnvl-env", "warning"), ("topology-label", "warning")}),
        (
            "F35-F47-F48-hicache-affinity-chunks",
            "name=as-it-is",
            {("host-memory", "warning"), ("session-affinity", "warning"), ("prefill-chunk", "warning")},
        ),
        ("F41-pipeline-prefill", "name=as-it-is", {("pipeline-prefill", "warning")}),
    ],
)
def test_revisions_that_failed(tmp_path, name, edit, rules):
    edit = edit.format(model=write_checkpoint(tmp_path, **WIDE_MOE))
    assert rules <= check_shared_recipes("families/broken", f"{name}.yaml", options=["--set", edit]).rules


@pytest.mark.parametrize("family", ["dsv4-h100", "dsv4-gb300", "dsv4-b300", "glm5-b200", "glm5.2-gb300"])
def test_the_families_get_no_error(tmp_path, family):
    assert check_shared_recipes("families", family).exit_code == 0
    if family.startswith("dsv4"):
        model = write_checkpoint(tmp_path, gib=805, **WIDE_MOE)
        assert check_shared_recipes("families", family, options=["--set", f"model.path={model}"]).exit_code == 0


def test_the_corpus_gets_exactly_the_expected_errors_and_warnings():
    findings = check_shared_recipes("schema1").findings
    errors = [finding for finding in findings if finding["severity"] == "error"]
    assert len(errors) == 2
    assert all("gsm8k-bench" in finding["message"] for finding in errors)
    rules = {
        "gpu_count_mismatch": "gpu-count",
        "duplicate_key": "duplicate-key",
        "synthetic_acceptance": "synthetic-acceptance",
        "no_mnnvl_env": "mnnvl-env",
        "idle_nodes": "idle-nodes",
    }
    rows = [line.split("\t") for line in get_shared_path("recipes/suspect.tsv").read_text().splitlines()]
    found = {(f["rule"], f["recipe"].partition("/schema1/")[2]) for f in findings if f["rule"] in rules.values()}
    assert found == {(rules[kind], path) for kind, path, *_ in rows if kind in rules}


async def test_the_manual_lists_every_rule():
    listed = set(re.findall(r"^\| `([a-z0-9-]+)` \|", (CHECKOUT / "docs/checks.md").read_text(), re.MULTILINE))
    assert {*RULES, *await load_declarative_rules(LocalHost(), ())} <= listed
