"""TRT-LLM's configuration against the classes in its image. TRT-LLM does not install without a GPU, so a package
that declares its classes in the same ways stands in for it."""

import os
import subprocess
import sys

import pytest

from orchestrator.images.inspection import INSPECTION_SCRIPT, build_inspection_arguments
from tests.checks.test_flag_validation import collect_findings

MODEL_SOURCE = """
class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")

class CacheOptions(StrictModel):
    free_share: Optional[float] = 0.9
    enable_block_reuse: bool = True

class TransceiverOptions(StrictModel):
    backend: Literal["UCX", "NIXL"] | None = None

class DraftOptions(StrictModel):
    draft_length: PositiveInt = Field(1, validation_alias=AliasChoices("draft_length", "draft_len"))

class TreeDraftOptions(DraftOptions):
    tree_width: int = 1

class PluginOptions(ForeignBase):
    level: int = 0

AnyDraft: TypeAlias = Optional[Union[DraftOptions, None]]

class BaseArgs(StrictModel):
    tensor_parallel_size: int = 1
    kv_cache_config: CacheOptions
    cache_transceiver_config: Optional[TransceiverOptions] = None

class TorchLlmArgs(BaseArgs):
    speculative_config: AnyDraft = None
    plugin_config: PluginOptions
    load_format: Literal["AUTO"] = "AUTO"
    model_kwargs: Dict[str, Any]

    @field_validator("load_format", mode="before")
    def convert_load_format(cls, value):
        return value.upper()
"""
P, D = "roles.prefill.args.", "roles.decode.args."
TRTLLM = ["engine=trtllm", P + "tp-size", D + "tp-size"]
TRTLLM += [
    role + edit for role in (P, D) for edit in ("tensor_parallel_size=8", "cache_transceiver_config.backend=UCX")
]


@pytest.fixture(scope="module")
def inspection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image")
    files = {
        "tensorrt_llm/__init__.py": "raise ImportError('libcuda.so.1')",
        "tensorrt_llm/llmapi/llm_args.py": MODEL_SOURCE,
        "tensorrt_llm/commands/serve.py": "cluster = options.pop('cluster_settings', None)",
        "dynamo/trtllm/args.py": "import tensorrt_llm",
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    argv = [sys.executable, INSPECTION_SCRIPT, *build_inspection_arguments(str(directory / "dump.json"))]
    subprocess.run(argv, check=True, env=os.environ | {"PYTHONPATH": str(directory)})
    return directory / "dump.json"


async def collect_config_findings(inspection, *edits):
    findings = await collect_findings(inspection, *TRTLLM, *edits)
    return [finding for finding in findings if "TRT-LLM in this image" in finding]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("tensor_paralel_size=8", ["error unknown-flag", "Did you mean `tensor_parallel_size`?"]),
        ("kv_cache_config.free_shar=0.5", ["error unknown-flag", "no key `kv_cache_config.free_shar`"]),
        ("free_share=0.5", ["error unknown-flag", "`kv_cache_config` has such a key"]),
        ("speculative_config.tree_depth=2", ["error unknown-flag", "no key `speculative_config.tree_depth`"]),
        ("kv_cache_config.free_share=most", ["error flag-value", "needs a number"]),
        ("kv_cache_config.enable_block_reuse=maybe", ["error flag-value", "needs true or false"]),
        ("kv_cache_config=0.5", ["error flag-value", "needs a map"]),
        ("speculative_config.draft_length=1.5", ["error flag-value", "needs a whole number"]),
        ("cache_transceiver_config.backend=ucx", ["error flag-value", "Did you mean `UCX`?"]),
    ],
)
async def test_an_invalid_key_or_value_is_reported(inspection, edit, expected):
    (finding,) = await collect_config_findings(inspection, D + edit)
    assert all(fragment in finding for fragment in expected), finding


async def test_what_the_engine_converts_or_does_not_declare_passes(inspection):
    edits = [
        "cluster_settings.size=2",
        "speculative_config.draft_len=3",
        "speculative_config.tree_width='2'",
        "plugin_config.inherited=1",
        "load_format=auto",
        "model_kwargs.anything=1",
        "kv_cache_config.free_share=1e-1",
    ]
    assert await collect_config_findings(inspection, *(D + edit for edit in edits)) == []
