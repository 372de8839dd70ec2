"""Renders a model's Jinja chat template as transformers does, without importing it, which takes seconds."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

lazy from jinja2 import TemplateError
lazy from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.loadgen.prompts.errors import WorkloadError

ChatTemplate = Callable[[str], str]
"""Returns the prompt for one user message, including the generation prompt."""

# These tags only mark the assistant's text for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def get_special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return `bos_token` and the other special tokens in `config`, the content of tokenizer_config.json."""
    values = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in values.items() if isinstance(value, str)}


def load_template(directory: Path, config: dict[str, Any]) -> ChatTemplate | None:
    file = directory / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return _compile_template(source, get_special_tokens(config), where=str(directory)) if source else None


def _compile_template(source: str, tokens: dict[str, str], *, where: str) -> ChatTemplate:
    def raise_template_error(message: object) -> NoReturn:
        raise WorkloadError(f"cannot render the chat template: {message}", where=where)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=raise_template_error, strftime_now=datetime.now().strftime)
    untagged_source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)

    def apply_template(text: str) -> str:
        messages = [{"role": "user", "content": text}]
        return template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens)

    try:
        template = environment.from_string(untagged_source)
        # Each render copies the globals, which takes several times longer from Jinja's ChainMap.
        template.globals = dict(template.globals)
        apply_template("a")
    except TemplateError as error:
        raise_template_error(error)
    return apply_template
