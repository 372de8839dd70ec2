"""Gets an engine's own chat encoding, for models such as DeepSeek-V4 that have no Jinja template.

This file's text runs in the engine's container as `python3 -c TEXT NAME MODEL`, so it imports nothing from
this package. Its last output line is the JSON of a ChatFrame.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

_PLACEHOLDER = "slurmserve-message"
_SAMPLE_MESSAGE = " Two\n\nlines, <b>spaces</b> and \u4e2d\u6587 "


def _get_env_setting(name: str, older_name: str) -> str:
    return os.environ.get(name, os.environ.get(older_name, "")).strip()


def _load_sglang_encoding(model: str) -> tuple[Callable[[str], str], Any]:
    encoding = importlib.import_module("sglang.srt.entrypoints.openai.encoding_dsv4")
    thinking = _get_env_setting("SGLANG_DEFAULT_THINKING", "SGLANG_ENABLE_THINKING").lower()
    effort = _get_env_setting("SGLANG_DSV4_REASONING_EFFORT", "SGLANG_REASONING_EFFORT")

    def encode_message(text: str) -> str:
        return str(
            encoding.encode_messages(
                [{"role": "system", "content": ""}, {"role": "user", "content": text}],
                thinking_mode="thinking" if thinking in ("1", "true", "yes", "on") else "chat",
                reasoning_effort=effort if effort in ("high", "max") else None,
            )
        )

    return encode_message, None


def _wrap_chat_template(tokenizer: Any) -> tuple[Callable[[str], str], Any]:
    def encode_message(text: str) -> str:
        messages = [{"role": "user", "content": text}]
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    return encode_message, tokenizer


def _load_vllm_encoding(model: str) -> tuple[Callable[[str], str], Any]:
    plain = importlib.import_module("transformers").PreTrainedTokenizerFast.from_pretrained(model)
    return _wrap_chat_template(importlib.import_module("vllm.tokenizers.deepseek_v4").get_deepseek_v4_tokenizer(plain))


def _load_tokenizer_class(name: str, model: str) -> tuple[Callable[[str], str], Any]:
    module, _, attribute = name.rpartition(".")
    if not module:
        sys.exit(f"custom_tokenizer {name!r} is neither glm_moe_dsa nor module.Class")
    tokenizer_class = getattr(importlib.import_module(module), attribute)
    return _wrap_chat_template(tokenizer_class.from_pretrained(model, trust_remote_code=True))


_LOADERS = {
    "sa_bench_tokenizers.sglang_deepseek_v4.SGLangDeepseekV4Tokenizer": _load_sglang_encoding,
    "sa_bench_tokenizers.vllm_deepseek_v4.VLLMDeepseekV4Tokenizer": _load_vllm_encoding,
}


def main(name: str, model: str) -> None:
    encode_message, tokenizer = _LOADERS[name](model) if name in _LOADERS else _load_tokenizer_class(name, model)
    before, _, after = encode_message(_PLACEHOLDER).partition(_PLACEHOLDER)
    if encode_message(_SAMPLE_MESSAGE) != before + _SAMPLE_MESSAGE + after:
        sys.exit(f"custom_tokenizer {name!r} rewrites the text of a message, which is not supported")
    ids = [] if tokenizer is None else tokenizer.encode(before + after, add_special_tokens=False)
    print("\n" + json.dumps({"before": before, "after": after, "sample_ids": ids}))


if __name__ == "__main__":
    main(*sys.argv[1:])
