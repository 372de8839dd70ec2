"""A large checkpoint with random weights, and a slow filesystem to load it from."""

import contextlib
import json
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from tests.support.lab import get_tokenizer_directory, open_cached_directory
from tests.support.wait import wait_until

_HIDDEN_SIZE, _INTERMEDIATE_SIZE = 1024, 4096
_LAYERS_PER_SHARD = 6
_LAYER_SHAPES = {
    **{f"self_attn.{name}_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE) for name in "qkvo"},
    "mlp.gate_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
    "mlp.up_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
    "mlp.down_proj": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    "input_layernorm": (_HIDDEN_SIZE,),
    "post_attention_layernorm": (_HIDDEN_SIZE,),
}
_READ_THREAD_COUNT = 64
_CHUNK_BYTES = 32 << 20


def generate_checkpoint(size_gb: float) -> Path:
    """Return the directory of a float32 Llama of at least `size_gb`, with SmolLM2's tokenizer."""
    tokenizer_directory = get_tokenizer_directory()
    with open_cached_directory(f"llama-{size_gb:g}gb") as (directory, is_new):
        if not is_new:
            return directory
        shutil.copytree(tokenizer_directory, directory, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        config = json.loads((directory / "config.json").read_text())
        embedding_shape = (config["vocab_size"], _HIDDEN_SIZE)
        layer_values = sum(map(math.prod, _LAYER_SHAPES.values()))
        layer_count = max(math.ceil((size_gb * 1e9 / 4 - math.prod(embedding_shape)) / layer_values), 1)
        config |= {"hidden_size": _HIDDEN_SIZE, "intermediate_size": _INTERMEDIATE_SIZE, "torch_dtype": "float32"}
        config |= {"num_hidden_layers": layer_count, "num_attention_heads": 8, "num_key_value_heads": 8}
        (directory / "config.json").write_text(json.dumps(config))
        shards = [{"embed_tokens": embedding_shape, "norm": (_HIDDEN_SIZE,)}]
        for first in range(0, layer_count, _LAYERS_PER_SHARD):
            layers = range(first, min(first + _LAYERS_PER_SHARD, layer_count))
            shards.append({f"layers.{i}.{name}": shape for i in layers for name, shape in _LAYER_SHAPES.items()})
        values = numpy.random.default_rng(0).standard_normal(math.prod(embedding_shape), numpy.float32) / 50
        weight_map = {}
        for number, shapes in enumerate(shards, 1):
            file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors = {f"model.{name}.weight": values[: math.prod(s)].reshape(s) for name, s in shapes.items()}
            save_file(tensors, directory / file_name, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file_name)
        (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        os.sync()
    return directory


@contextlib.contextmanager
def copy_to_memory(directory: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        yield Path(shutil.copytree(directory, Path(parent, directory.name)))


@contextlib.contextmanager
def mount_slow_filesystem(directory: Path, latency_ms: float) -> Iterator[Path]:
    """Yield a view of `directory` that adds `latency_ms` to each read request. Needs root and libfuse3-dev."""
    with tempfile.TemporaryDirectory() as parent:
        program, mount_point = Path(parent, "slow_filesystem"), Path(parent, directory.name)
        source = Path(__file__).with_name("slow_filesystem.c")
        subprocess.run(["cc", "-O2", "-I/usr/include/fuse3", source, "-lfuse3", "-o", program], check=True)
        mount_point.mkdir()
        with subprocess.Popen([program, directory, str(int(latency_ms * 1000)), mount_point]) as process:
            try:
                wait_until(mount_point.is_mount)
                yield mount_point
            finally:
                process.terminate()


def evict_checkpoint(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_parallel_read(directory: Path) -> float:
    """Return the seconds that many threads take to read the evicted checkpoint."""

    def read_chunk(path: Path, offset: int) -> None:
        with path.open("rb", buffering=0) as file:
            for position in range(offset, offset + _CHUNK_BYTES, 1 << 20):
                os.pread(file.fileno(), 1 << 20, position)

    evict_checkpoint(directory)
    chunks = [
        (p, offset) for p in directory.glob("*.safetensors") for offset in range(0, p.stat().st_size, _CHUNK_BYTES)
    ]
    started_at = time.monotonic()
    with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
        list(pool.map(read_chunk, *zip(*chunks, strict=True)))
    return time.monotonic() - started_at
