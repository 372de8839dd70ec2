"""sa-bench's random workload, token for token."""

from collections.abc import Iterator

import msgspec
import numpy as np

from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.prompt_salt import SALT_WORD_COUNT
from orchestrator.loadgen.prompts.prompt_tokenizer import PromptTokenizer
from orchestrator.loadgen.prompts.random_prompt_builder import TokenRange, build_texts_directly
from orchestrator.loadgen.prompts.request_file import RequestEntry, RequestSpec
from orchestrator.loadgen.prompts.token_vocabulary import TokenVocabulary
from orchestrator.loadgen.workloads.common import (
    draw_arrivals,
    draw_lengths,
    encode_message,
    find_content_start,
    mark_salt_range,
    measure_common_prefix,
    measure_encoded_size,
)
from orchestrator.model.load import LoadSpec

_BATCH_TOKENS = 2_000_000
# Creating a RandomPromptBuilder costs about as much as tokenizing the vocabulary this many times.
_BUILDER_SETUP_COST = 3
_HEAD_CHARACTERS = 64


def generate_entries(load: LoadSpec, vocabulary: TokenVocabulary) -> Iterator[RequestEntry]:
    tokenizer, count = vocabulary.tokenizer, load.requests
    apply_template = tokenizer.apply_template if load.chat_template else None
    if load.chat_template and apply_template is None and load.endpoint == "completions":
        raise WorkloadError(
            "has no chat template",
            where=str(vocabulary.directory),
            hint="Set benchmark.custom_tokenizer, or use_chat_template: false (--no-chat-template).",
        )
    template_tokens = tokenizer.count_template_tokens() if apply_template else 0
    if load.isl <= template_tokens:
        raise WorkloadError(
            f"an input length of {load.isl} leaves no room beside the chat template's {template_tokens} tokens",
            hint="Raise isl, or set benchmark.use_chat_template: false (--no-chat-template).",
        )

    # The order of these draws is part of the workload.
    random = np.random.RandomState(load.seed)
    lengths = draw_lengths(random, load.isl - template_tokens, load.range_ratio, count)
    output_lens = draw_lengths(random, load.osl, load.range_ratio, count)
    offsets = random.randint(0, tokenizer.vocab_size, size=count).tolist()
    arrivals = draw_arrivals(random, count)

    ranges = [
        TokenRange((offset + index) % tokenizer.vocab_size, int(length * 1.5) if apply_template else length, length)
        for index, (offset, length) in enumerate(zip(offsets, lengths, strict=True))
    ]
    builder = vocabulary.prompt_builder if count * load.isl > _BUILDER_SETUP_COST * tokenizer.vocab_size else None
    batch_size = min(4096, max(16, _BATCH_TOKENS // load.isl))
    template_prefix = (
        apply_template("a")[: measure_common_prefix(apply_template("a"), apply_template("b"))] if apply_template else ""
    )
    for first in range(0, count, batch_size):
        batch = ranges[first : first + batch_size]
        texts = builder.build_texts(batch) if builder else build_texts_directly(tokenizer, batch)
        for index, (text, head) in enumerate(zip(texts, _find_heads(tokenizer, texts), strict=True), first):
            total = lengths[index] + template_tokens
            request = RequestSpec(
                total, output_lens[index], arrivals[index], ranges[index].start, template_tokens / total
            )
            if load.endpoint == "chat":
                start, prompt = find_content_start("user"), encode_message("user", text)
            else:
                wrapped = apply_template(text) if apply_template else text
                start, prompt = 1 + measure_encoded_size(template_prefix), msgspec.json.encode(wrapped)
                # A template may trim the message.
                head = next(
                    each for each in (head, head.lstrip(), "") if wrapped.startswith(each, len(template_prefix))
                )
            yield mark_salt_range(request, start, head, lengths[index]), prompt


def _find_heads(tokenizer: PromptTokenizer, texts: list[str]) -> list[str]:
    """Return the first tokens of each text, which a salt replaces so that the prompt keeps its length."""
    encoded = tokenizer.encode([text[:_HEAD_CHARACTERS] for text in texts])
    heads = tokenizer.decode([ids[:SALT_WORD_COUNT] for ids in encoded])
    # SentencePiece drops the first space, and the last token may end inside a character.
    return [
        text[: measure_common_prefix(text, head if text[:1] == head[:1] else f" {head}")]
        for text, head in zip(texts, heads, strict=True)
    ]
