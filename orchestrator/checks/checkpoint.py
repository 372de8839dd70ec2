"""Reads a model directory: config.json, the chat template and the headers of the safetensors shards."""

import asyncio
import json
import re
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Struct, field
from msgspec.json import decode

from orchestrator.host.base import FileEntry, Host
from orchestrator.host.task_group import open_task_group

_INDEX_FILE_NAME = "model.safetensors.index.json"
_OTHER_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".gguf")
_MAX_JSON_BYTES = 128 << 20
_MAX_CONCURRENT_SHARDS = 8


class CheckpointInfo(Struct, frozen=True, kw_only=True):
    config: dict[str, Any]
    """config.json, with the keys of a nested `text_config` moved to the top level."""
    weight_bytes: int
    config_error: str = field(default="", name="config_fault")
    shard_errors: tuple[str, ...] = field(default=(), name="shard_faults")
    may_be_quantized: bool = True
    """The directory has hf_quant_config.json, in which ModelOpt describes its quantization."""
    template_has_dot_index: bool | None = None
    """The chat template indexes with `x.0` instead of `x[0]`. None if there is no template."""

    def get_size(self, *names: str) -> int | None:
        """Return the value of the first of `names` that is a positive integer in `config`."""
        values = (self.config.get(name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), None)

    @property
    def expert_count(self) -> int | None:
        return self.get_size("n_routed_experts", "num_experts", "num_local_experts")


class _ShardIndex(Struct):
    weight_map: dict[str, str]


class _TensorHeader(Struct):
    data_offsets: tuple[int, int] | str = ""


async def read_checkpoint(host: Host, directory: Path, entries: list[FileEntry]) -> CheckpointInfo:
    files = {entry.name: entry for entry in entries if not entry.is_dir}

    async def read_file(name: str) -> bytes:
        return await host.read_file(directory / name, limit=_MAX_JSON_BYTES) if name in files else b""

    config, config_error = _parse_config(await read_file("config.json"), files)
    if isinstance(config.get("text_config"), dict):
        config |= config.pop("text_config")

    shards = sorted(name for name in files if name.endswith(".safetensors"))
    errors = []
    if _INDEX_FILE_NAME in files:
        try:
            shards = sorted(set(decode(await read_file(_INDEX_FILE_NAME), type=_ShardIndex).weight_map.values()))
        except DecodeError:
            errors.append(f"{_INDEX_FILE_NAME} is damaged")
    elif numbered := next(filter(None, (re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,5})\..*)", s) for s in shards)), None):
        stem, digits, tail, total = numbered.groups()
        shards = [f"{stem}{n:0{len(digits)}}{tail}" for n in range(1, int(total) + 1)]
    if not shards and not any(name.endswith(_OTHER_WEIGHT_SUFFIXES) for name in files):
        errors.append("it contains no weights")

    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_SHARDS)

    async def inspect_shard(name: str) -> tuple[int, str]:
        async with semaphore:
            entry = files.get(name) or await host.stat_path(directory / name)
            return (
                (entry.size, await _check_shard_length(host, directory / name, entry.size))
                if entry
                else (0, f"{name} is missing")
            )

    async with open_task_group() as group:
        tasks = [group.create_task(inspect_shard(name)) for name in shards]
    results = [task.result() for task in tasks]
    template = (
        await read_file("chat_template.jinja")
        or (await read_file("tokenizer_config.json")).partition(b'"chat_template"')[2]
    )
    return CheckpointInfo(
        config=config,
        weight_bytes=sum(size for size, _ in results),
        config_error=config_error,
        shard_errors=(*errors, *(error for _, error in results if error)),
        may_be_quantized="hf_quant_config.json" in files,
        template_has_dot_index=_has_dot_index(template) if template else None,
    )


def _parse_config(text: bytes, files: dict[str, FileEntry]) -> tuple[dict[str, Any], str]:
    if "config.json" not in files:
        return {}, "" if "params.json" in files or any(n.endswith(".gguf") for n in files) else "is missing"
    try:
        # Some files contain Infinity, which the engines accept but the on-disk cache cannot store.
        config = json.loads(text, parse_constant=lambda _: None)
    except ValueError, RecursionError:
        config = None
    return (config, "") if isinstance(config, dict) else ({}, "is not a JSON object")


def _has_dot_index(template: bytes) -> bool:
    code = b" ".join(re.findall(rb"\{[{%](.{0,2000}?)[%}]\}", template, re.DOTALL))
    without_strings = re.sub(rb"""'[^']*'|"[^"]*\"""", b"", code)
    return re.search(rb"(?:\b[A-Za-z_]\w*|\])\.\d", without_strings) is not None


async def _check_shard_length(host: Host, path: Path, size: int) -> str:
    """Return a description of the shard's damage, or an empty string.

    A shard starts with the length of a JSON header, which gives the end offset of every tensor.
    """
    header_length = int.from_bytes(await host.read_file(path, limit=8), "little")
    if not 2 <= header_length <= min(size - 8, _MAX_JSON_BYTES):
        return f"{path.name} is truncated, or is not a safetensors file ({size:,} bytes)"
    try:
        header = decode(await host.read_file(path, offset=8, limit=header_length), type=dict[str, _TensorHeader | None])
    except DecodeError:
        return f"{path.name} has a damaged header"
    ends = [t.data_offsets[1] for t in header.values() if t and isinstance(t.data_offsets, tuple)]
    expected_size = 8 + header_length + max(ends, default=0)
    return f"{path.name} is truncated: it has {size:,} of {expected_size:,} bytes" if size < expected_size else ""
