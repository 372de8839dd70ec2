"""Prefill and decode settings that would corrupt a KV transfer."""

import pytest

from tests.support.recipes import SCHEMA_2, check_recipe, find_line_number, write_checkpoint

P, D = "roles.prefill.args.", "roles.decode.args."
BF16 = {"torch_dtype": "bfloat16"}
YARN = {"rope_type": "yarn", "factor": 4.0}
YARN_OVERRIDE = """json-model-override-args='{"rope_scaling": {"factor": 4.0, "rope_type": "yarn"}}'"""


# config.json (None when the model cannot be read), the edits, and the severity of `kv-layout`.
@pytest.mark.parametrize(
    ("config", "edits", "severity"),
    [
        (BF16, [D + "dtype=float16"], "error"),
        (BF16, [P + "dtype=half", D + "dtype=auto"], "error"),
        (BF16, ["roles.decode.extra_args=[--dtype=float16]"], "error"),
        (BF16, ["engine=vllm", D + "dtype=float32"], "error"),
        (BF16, ["engine=trtllm", D + "dtype=float16"], "error"),
        (BF16, [D + "dtype=bfloat16"], None),
        (BF16, [P + "dtype=half", D + "dtype=float16"], None),
        ({"text_config": {"dtype": "float16"}}, [D + "dtype=bfloat16"], "error"),
        ({"dtype": "float16"}, [D + "dtype=half"], None),
        ({"dtype": "float32"}, [D + "dtype=float16"], "warning"),
        (None, [D + "dtype=float16"], "error"),
        (None, [D + "dtype=float16", "model.precision=fp16"], "warning"),
        (None, [D + "dtype=bfloat16"], "warning"),
        (BF16, [D + "kv-cache-dtype=fp8"], "error"),
        (BF16, ["engine=vllm", D + "kv-cache-dtype=bfloat16"], None),
        (BF16 | {"quantization_config": {"quant_method": "fp8"}}, [D + "kv-cache-dtype=fp8"], "warning"),
        ({"mamba_ssm_dtype": "float32"}, [D + "mamba-ssm-dtype=bfloat16"], "error"),
        ({"mamba_ssm_dtype": "float32"}, [D + "mamba-ssm-dtype=float32"], None),
        (None, [D + "quantization-param-path=/scales.json"], "error"),
        (BF16, [P + YARN_OVERRIDE], "error"),
        (BF16, [P + YARN_OVERRIDE, D + YARN_OVERRIDE], None),
        ({"rope_scaling": YARN}, [P + YARN_OVERRIDE], None),
        (BF16, [P + "json-model-override-args={max_position_embeddings: 9000}"], None),
        (BF16, [D + "quantization=fp8"], None),
    ],
)
def test_roles_that_disagree(tmp_path, config, edits, severity):
    model = [] if config is None else [f"model.path={write_checkpoint(tmp_path, **config)}"]

    result = check_recipe(tmp_path, *model, *edits)

    assert {level for rule, level in result.rules if rule == "kv-layout"} == {severity} - {None}
    assert result.exit_code == (severity == "error")


def test_the_finding_names_the_line_and_both_values(tmp_path):
    text = SCHEMA_2.replace("benchmark:", "      dtype: float16\nbenchmark:")

    finding = check_recipe(tmp_path, f"model.path={write_checkpoint(tmp_path, **BF16)}", text=text).get_finding(
        "kv-layout"
    )

    assert finding["line"] == find_line_number(text, "dtype")
    assert finding["message"].startswith("`dtype` is the default (bfloat16) on prefill and float16 on decode")


def test_a_modelopt_checkpoint_may_choose_an_fp8_cache_by_itself(tmp_path):
    model = write_checkpoint(tmp_path, **BF16)
    (model / "hf_quant_config.json").write_text('{"quantization": {"kv_cache_quant_algo": "FP8"}}')

    assert check_recipe(tmp_path, f"model.path={model}", D + "kv-cache-dtype=fp8").rules == {("kv-layout", "warning")}
