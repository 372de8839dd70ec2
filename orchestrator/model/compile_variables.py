"""The variables that direct the engines' compile and autotune caches."""

from typing import NamedTuple


class CacheVariable(NamedTuple):
    name: str
    value: str
    """Relative to the working copy, or to the home directory after `~/`. `{scope}` identifies a role's settings."""
    default_directories: tuple[str, ...] = ()
    """Where the files are without the variable, relative to the home directory."""
    overridden_by: tuple[str, ...] = ()
    """Other variables from which an engine derives this directory."""
    subdirectory: str = ""
    """What the library appends to the value."""


CACHE_KEY_PORTS = ("VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_MOONCAKE_BOOTSTRAP_PORT")
"""vLLM hashes these variables into the key of its `torch.compile` cache, so another port number compiles again."""

_SGLANG, _VLLM = "SGLANG_CACHE_DIR", "VLLM_CACHE_ROOT"

# The libraries' directories are those that SGLang derives from SGLANG_CACHE_DIR, so that kernels which are
# built into its images are found.
CACHE_VARIABLES = (
    CacheVariable(_SGLANG, "sglang", (".cache/sglang",)),
    CacheVariable("SGLANG_JIT_CACHE_DIR", "sglang/jit", (), (_SGLANG,)),
    CacheVariable("SGLANG_DG_CACHE_DIR", "sglang/deep_gemm", (".cache/deep_gemm",), (_SGLANG, "SGL_DG_CACHE_DIR")),
    # An embedding table of tens of GB, which would otherwise follow SGLANG_CACHE_DIR.
    CacheVariable("SGLANG_QWEN4_PLE_FILE_DIR", "~/.cache/sglang/ple", (), (_SGLANG,)),
    CacheVariable(_VLLM, "vllm", (".cache/vllm",)),
    CacheVariable("TRTLLM_DG_CACHE_DIR", "trtllm/deep_gemm", (".tensorrt_llm",)),
    CacheVariable("TLLM_AUTOTUNER_CACHE_PATH", "trtllm-autotune-{scope}.json"),
    CacheVariable("TRITON_CACHE_DIR", "sglang/triton", (".triton/cache",), (_SGLANG, _VLLM, "TRITON_HOME")),
    CacheVariable("TORCHINDUCTOR_CACHE_DIR", "sglang/inductor", (), (_SGLANG, _VLLM)),
    CacheVariable("FLASHINFER_WORKSPACE_BASE", "sglang", (".cache/flashinfer",), (_SGLANG,), ".cache/flashinfer"),
    CacheVariable("CUDA_CACHE_PATH", "sglang/nv", (".nv/ComputeCache",), (_SGLANG,)),
    CacheVariable("TILELANG_CACHE_DIR", "sglang/tilelang", (".tilelang/cache",), (_SGLANG,)),
    CacheVariable("TVM_FFI_CACHE_DIR", "tvm-ffi", (".cache/tvm-ffi",)),
)
