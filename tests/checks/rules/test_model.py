"""Recipes against a model's files."""

import os
import random

import pytest

from orchestrator.checks.rules.model import compute_too_long_fraction
from tests.support.recipes import check_recipe, write_checkpoint

D = "roles.decode.args."
FP8 = {"quantization_config": {"weight_block_size": [128, 128]}}
MOE = {"n_routed_experts": 384, "moe_intermediate_size": 3072, "n_shared_experts": 1, **FP8}
TP16 = ["roles.decode.nodes=2", D + "tp-size=16"]

# Rule, config.json, the edits that it refuses, and those that fix them.
CASES = [
    (
        "attention-heads",
        {"num_attention_heads": 28},
        [],
        ["roles.prefill.gpus=4", "roles.decode.gpus=4", "roles.prefill.args.tp-size=4", D + "tp-size=4"],
    ),
    (
        "attention-heads",
        {"text_config": {"num_attention_heads": 24}},
        TP16,
        [D + "dp-size=2", D + "enable-dp-attention=true"],
    ),
    ("attention-heads", {"num_attention_heads": 24}, TP16, [D + "attn-dp-size=2"]),
    ("experts", {"num_experts": 60}, [D + "ep-size=8"], [D + "ep-num-redundant-experts=4"]),
    ("quant-blocks", MOE, TP16, [D + "moe-a2a-backend=megamoe"]),
    ("quant-blocks", MOE, [*TP16, D + "ep-size=16"], [D + "tp-size=8", D + "ep-size=8", D + "pp-size=2"]),
    ("quant-blocks", {"intermediate_size": 25600, **FP8}, TP16, [D + "tp-size=8", D + "pp-size=2"]),
    (
        "quant-blocks",
        {
            "intermediate_size": 25600,
            "quantization_config": {"config_groups": {"group_0": {"weights": {"block_structure": [128, 128]}}}},
        },
        TP16,
        [D + "tp-size=8", D + "pp-size=2"],
    ),
    ("context-length", {"max_position_embeddings": 1500}, [], ["benchmark.osl=400"]),
    ("context-length", {"max_position_embeddings": 512, "rope_scaling": {"factor": 3}}, [], ["benchmark.osl=400"]),
]


@pytest.mark.parametrize(("rule", "config", "breaking_edits", "fixing_edits"), CASES, ids=[case[0] for case in CASES])
def test_config_json(tmp_path, rule, config, breaking_edits, fixing_edits):
    model = f"model.path={write_checkpoint(tmp_path, **config)}"
    assert check_recipe(tmp_path, model, *breaking_edits).rules == {(rule, "error")}
    assert check_recipe(tmp_path, model, *breaking_edits, *fixing_edits).findings == []


def test_shards_deleted_or_truncated_after_a_passing_check(tmp_path):
    directory = write_checkpoint(tmp_path)
    first, second = sorted(directory.glob("*.safetensors"))
    assert check_recipe(tmp_path, f"model.path={directory}").findings == []
    os.truncate(first, first.stat().st_size - 1)
    second.unlink()
    for _ in ("with the index", "by the shards' names"):
        message = check_recipe(tmp_path, f"model.path={directory}").get_finding("model-files")["message"]
        assert f"{first.name} is truncated" in message
        assert f"{second.name} is missing" in message
        (directory / "model.safetensors.index.json").unlink(missing_ok=True)


def test_a_git_lfs_pointer_and_a_damaged_config(tmp_path):
    directory = write_checkpoint(tmp_path)
    next(directory.glob("*.safetensors")).write_text("version 1\noid sha256:0\nsize 12345\n")
    (directory / "config.json").write_text("{")
    messages = " ".join(finding["message"] for finding in check_recipe(tmp_path, f"model.path={directory}").findings)
    assert "is not a JSON object" in messages
    assert "is not a safetensors file" in messages


def test_weights_against_gpu_memory(tmp_path):
    model = f"model.path={write_checkpoint(tmp_path, gib=800)}"
    assert check_recipe(tmp_path, model).rules == {("weights-fit", "error")}
    assert check_recipe(tmp_path, model, cluster={"gpu_memory_gib": 110}).rules == {("weights-fit", "warning")}
    assert check_recipe(tmp_path, model, "resources.gpu_type=b200").findings == []
    assert "no `gpu_memory_gib`" in check_recipe(tmp_path, model, "resources.gpu_type=other").unchecked


def test_host_pool_size_depends_on_the_weight_size(tmp_path):
    pools = [
        f"model.path={write_checkpoint(tmp_path, gib=800)}",
        "resources.gpu_type=b300",
        D + "enable-hierarchical-cache=true",
    ]
    cluster = {"node_memory_gib": 1000}
    assert check_recipe(tmp_path, *pools, D + "hicache-ratio=2", cluster=cluster).rules == {("host-memory", "error")}
    assert check_recipe(tmp_path, *pools, D + "hicache-ratio=0.5", cluster=cluster).findings == []


@pytest.mark.parametrize(
    ("template", "is_rejected"), [("{{ m.content.0.type }}", True), ("{{ m[0] ~ 'v.1' ~ 1.0 }} a.0", False)]
)
def test_the_chat_template_decides_whether_dynamo_is_too_old(tmp_path, template, is_rejected):
    directory = write_checkpoint(tmp_path)
    (directory / "chat_template.jinja").write_text(template)
    result = check_recipe(
        tmp_path, f"model.path={directory}", "benchmark.type=agentic", "dynamo.install=true", "dynamo.source.pypi=1.1.0"
    )
    assert (("dynamo-too-old", "error") in result.rules) == is_rejected


@pytest.mark.parametrize("limit", [7300, 7500, 8300, 9100, 9216])
def test_the_too_long_fraction_matches_random_sampling(limit):
    draw = random.Random(0).uniform
    drawn = sum(draw(0.8, 1) * 8192 + draw(0.8, 1) * 1024 > limit for _ in range(20_000)) / 20_000
    assert compute_too_long_fraction(limit, 8192, 1024, 0.8) == pytest.approx(drawn, abs=0.01)


def test_a_context_flag_does_not_lengthen_the_model(tmp_path):
    edits = [f"model.path={write_checkpoint(tmp_path, max_position_embeddings=1500)}", D + "context-length=4096"]
    assert check_recipe(tmp_path, *edits).rules == {("context-length", "error"), ("context-length", "warning")}
    assert check_recipe(tmp_path, *edits, "environment.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1").findings == []


def test_a_template_that_old_dynamo_cannot_parse_stops_any_benchmark(tmp_path):
    directory = write_checkpoint(tmp_path)
    (directory / "chat_template.jinja").write_text("{{ messages.0.content }}")
    edits = [f"model.path={directory}", "dynamo.install=true"]
    assert check_recipe(tmp_path, *edits, "dynamo.source.pypi=1.1.0").rules == {("dynamo-too-old", "error")}
    assert check_recipe(tmp_path, *edits, "dynamo.source.pypi=1.2.1").findings == []
