"""Loads the tokenizer that sa-bench would load, behind the batch interface that prompt generation needs."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

lazy import tokenizers
lazy from huggingface_hub.utils.tqdm import disable_progress_bars
lazy from transformers import AutoTokenizer

from orchestrator.host.hub import download_snapshot
from orchestrator.loadgen.prompts.chat_template import ChatTemplate, get_special_tokens, load_template
from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.load import ChatFrame, LoadSpec
from orchestrator.model.records import replace

_FILE_PATTERNS = (
    "config.json",
    "tokeniz*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.py",
)


@dataclass(frozen=True)
class PromptTokenizer:
    vocab_size: int
    """Without added tokens."""
    encode: Callable[[list[str]], list[list[int]]]
    """Adds no special tokens."""
    decode: Callable[[Sequence[Sequence[int]]], list[str]]
    """Keeps special tokens."""
    apply_template: ChatTemplate | None

    def count_template_tokens(self) -> int:
        """Return the number of tokens that the chat template adds to a message."""
        return len(self.encode([self.apply_template("a")])[0]) - 1 if self.apply_template else 0


def locate_tokenizer(source: str) -> Path:
    """Return the tokenizer's directory. If `source` is a Hugging Face id, download it without the weights."""
    if os.path.exists(source):
        return Path(source) if os.path.isdir(source) else Path(source).parent
    disable_progress_bars()
    try:
        return download_snapshot(source.removeprefix("hf:"), allow_patterns=list(_FILE_PATTERNS))
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        raise WorkloadError(
            f"is neither a directory nor a model that can be downloaded: {str(error).splitlines()[0]}",
            where=source,
            hint="Specify the directory that contains tokenizer.json, or a Hugging Face id.",
        ) from error


def compute_fingerprint(directory: Path) -> str:
    """Return a hash of every file in `directory` that can affect a prompt."""
    digest = hashlib.sha256()
    for path in sorted(directory.iterdir()):
        if any(fnmatch(path.name, pattern) for pattern in _FILE_PATTERNS) and path.is_file():
            content = path.read_bytes()
            digest.update(f"{path.name} {len(content)}".encode())
            digest.update(content)
            if b"strftime_now" in content:
                digest.update(date.today().isoformat().encode())
    return digest.hexdigest()


def load_tokenizer(directory: Path, load: LoadSpec) -> PromptTokenizer:
    # `tokenizers` warns at each fork unless this is set.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    try:
        config = _read_config(directory / "special_tokens_map.json") | _read_config(directory / "tokenizer_config.json")
        tokenizer = _load_without_transformers(directory, config, load) or _load_with_transformers(directory, load)
    except SlurmserveError:
        raise
    except Exception as error:  # `tokenizers` raises bare Exceptions, and a model's own code anything.
        raise WorkloadError(
            f"contains no loadable tokenizer: {' '.join(str(error).split())[:300]}",
            where=str(directory),
            hint="Specify the directory that contains the model's tokenizer.json and tokenizer_config.json.",
        ) from error
    return _apply_chat_frame(tokenizer, load.chat_frame) if load.chat_frame else tokenizer


def _read_config(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _load_tokenizer_json(directory: Path) -> Any:
    file = directory / "tokenizer.json"
    return tokenizers.Tokenizer.from_file(str(file)) if file.exists() else None


def _load_without_transformers(directory: Path, config: dict[str, Any], load: LoadSpec) -> PromptTokenizer | None:
    """Load tokenizer.json alone, or return None. For byte-level BPE, transformers gives the same tokens."""
    raw = _load_tokenizer_json(directory)
    if raw is None:
        return None
    is_byte_level = (type(raw.model).__name__, type(raw.decoder).__name__) == ("BPE", "ByteLevel")
    if not load.custom_tokenizer and (not is_byte_level or "auto_map" in config):
        return None
    raw.no_truncation()
    raw.no_padding()
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
    known = {token.content for token in raw.get_added_tokens_decoder().values()}
    added = [*(token["content"] for _, token in listed), *get_special_tokens(config).values()]
    raw.add_special_tokens([token for token in added if token not in known])
    return PromptTokenizer(
        raw.get_vocab_size(with_added_tokens=False),
        lambda texts: [encoded.ids for encoded in raw.encode_batch_fast(texts, add_special_tokens=False)],
        lambda id_lists: raw.decode_batch(id_lists, skip_special_tokens=False),
        load_template(directory, config),
    )


def _load_with_transformers(directory: Path, load: LoadSpec) -> PromptTokenizer:
    # transformers reads this when the next line imports it.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    loaded = AutoTokenizer.from_pretrained(str(directory), trust_remote_code=load.trust_remote_code)
    raw, backend = _load_tokenizer_json(directory), getattr(loaded, "backend_tokenizer", None)
    # transformers 5 rebuilds the pre-tokenizer and decoder from the class name, and sa-bench restores the model's.
    stages = [getattr(each, "pre_tokenizer", None) for each in (raw, backend)]
    if backend is not None and None not in stages and type(stages[0]) is not type(stages[1]):
        backend.pre_tokenizer, backend.decoder = raw.pre_tokenizer, raw.decoder

    def apply_template(text: str) -> str:
        messages = [{"role": "user", "content": text}]
        return str(loaded.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    return PromptTokenizer(
        loaded.vocab_size,
        lambda texts: [loaded.encode(text, add_special_tokens=False) for text in texts],
        lambda id_lists: [loaded.decode(token_ids) for token_ids in id_lists],
        apply_template if loaded.chat_template else None,
    )


def _apply_chat_frame(tokenizer: PromptTokenizer, frame: ChatFrame) -> PromptTokenizer:
    if frame.sample_ids and tuple(tokenizer.encode([frame.before + frame.after])[0]) != frame.sample_ids:
        raise WorkloadError(
            "the custom tokenizer produces different tokens from the model's tokenizer files",
            hint="Only its chat encoding can be used. Remove benchmark.custom_tokenizer.",
        )
    return replace(tokenizer, apply_template=lambda text: frame.before + text + frame.after)
