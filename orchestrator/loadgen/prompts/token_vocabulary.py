"""A tokenizer and the data derived from it, each computed on first use."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.prompt_tokenizer import (
    PromptTokenizer,
    compute_fingerprint,
    load_tokenizer,
    locate_tokenizer,
)
from orchestrator.loadgen.prompts.random_prompt_builder import RandomPromptBuilder
from orchestrator.model.load import LoadSpec

_WORD_CANDIDATES = 16384


class TokenVocabulary:
    def __init__(self, load: LoadSpec) -> None:
        self._load = load
        self.directory = locate_tokenizer(load.tokenizer)
        self.fingerprint = compute_fingerprint(self.directory)

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        return load_tokenizer(self.directory, self._load)

    @cached_property
    def prompt_builder(self) -> RandomPromptBuilder:
        return RandomPromptBuilder(self.tokenizer)

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode([text])[0])

    def generate_words(self, count: int, *seeds: int) -> str:
        """Return random text of `count` tokens. With the same `seeds`, a shorter text is a prefix of a longer one."""
        return "".join(
            self._single_token_words[np.random.default_rng(seeds).integers(len(self._single_token_words), size=count)]
        )

    @cached_property
    def _single_token_words(self) -> NDArray[np.object_]:
        """The words that are one token, each with a leading space."""
        tokenizer = self.tokenizer
        pieces = tokenizer.decode([[each] for each in range(min(tokenizer.vocab_size, _WORD_CANDIDATES))])
        words = sorted({f" {word}" for word in map(str.strip, pieces) if word.isascii() and word.isalpha()})
        base_ids, *encoded = tokenizer.encode(["the", *(f"the{word}" for word in words)])
        single = [word for word, ids in zip(words, encoded, strict=True) if len(ids) == len(base_ids) + 1]
        if len(single) < 2:
            raise WorkloadError("has no tokens that are whole words", where=str(self.directory))
        return np.array(single, dtype=object)
