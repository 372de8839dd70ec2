"""Builds the text of sa-bench's random prompts without tokenizing each prompt in full.

A prompt is a range of consecutive token ids that is decoded, encoded again, truncated and decoded. Ranges
wrap around the vocabulary, so all prompts consist of the same pieces. The vocabulary is split into blocks at
positions where tokenization does not depend on the preceding text, and each block is tokenized once. Only the
two ends of each prompt then need tokenizing.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.loadgen.prompts.prompt_tokenizer import PromptTokenizer

_BLOCK_IDS = 48
_GROUP_BLOCKS = 16


class TokenRange(NamedTuple):
    start: int
    span: int
    """How many consecutive ids are decoded."""
    length: int
    """How many tokens of their text are kept."""


def _list_token_ids(start: int, stop: int, size: int) -> list[int]:
    return list(range(start, stop)) if stop <= size else [each % size for each in range(start, stop)]


def build_texts_directly(tokenizer: PromptTokenizer, ranges: Sequence[TokenRange]) -> list[str]:
    """The reference implementation: decode, encode, truncate and decode each of `ranges`."""
    texts = tokenizer.decode(
        [
            _list_token_ids(token_range.start, token_range.start + token_range.span, tokenizer.vocab_size)
            for token_range in ranges
        ]
    )
    encoded = tokenizer.encode(texts)
    return tokenizer.decode([ids[: token_range.length] for ids, token_range in zip(encoded, ranges, strict=True)])


def _find_block_starts(tokenizer: PromptTokenizer) -> list[int]:
    """Return ids that start a word with a space, where the previous id ends with a letter."""
    pieces = tokenizer.decode([[each] for each in range(tokenizer.vocab_size)])
    starts = [-_BLOCK_IDS]
    for index in range(1, len(pieces)):
        is_block_full = index - starts[-1] >= _BLOCK_IDS
        if (
            is_block_full
            and pieces[index][:1] == " "
            and pieces[index][1:2].isalpha()
            and pieces[index - 1][-1:].isalpha()
        ):
            starts.append(index)
    return starts[1:]


class RandomPromptBuilder:
    def __init__(self, tokenizer: PromptTokenizer) -> None:
        self._tokenizer = tokenizer
        size = tokenizer.vocab_size
        self._block_starts = starts = _find_block_starts(tokenizer)
        ends = [*starts[1:], *(cut + size for cut in starts[:1])]
        blocks = [_list_token_ids(start, end, size) for start, end in zip(starts, ends, strict=True)]
        self._spans = [len(block) for block in blocks]
        self._tokens = tokenizer.encode(tokenizer.decode(blocks))
        self._texts = tokenizer.decode(self._tokens)
        self.is_spliceable = len(starts) > 1 and self._are_blocks_independent(blocks)

    def _are_blocks_independent(self, blocks: list[list[int]]) -> bool:
        """Return whether adjacent blocks tokenize the same together as separately."""
        # Consecutive groups share a block, so each boundary is inside one group. Block -1 is the last.
        groups = [
            range(start - 1, min(start + _GROUP_BLOCKS, len(blocks))) for start in range(0, len(blocks), _GROUP_BLOCKS)
        ]

        def join_groups(id_lists: list[list[int]]) -> list[list[int]]:
            return [[*id_lists[index] for index in group] for group in groups]

        tokens = self._tokenizer.encode(self._tokenizer.decode(join_groups(blocks)))
        texts = ["".join(self._texts[index] for index in group) for group in groups]
        return tokens == join_groups(self._tokens) and self._tokenizer.decode(tokens) == texts

    def build_texts(self, ranges: Sequence[TokenRange]) -> list[str]:
        """Return the same texts as `build_texts_directly`."""
        if not self.is_spliceable:
            return build_texts_directly(self._tokenizer, ranges)
        tokenizer, size, block_count = self._tokenizer, self._tokenizer.vocab_size, len(self._block_starts)
        first_blocks = [bisect_left(self._block_starts, token_range.start + 1) for token_range in ranges]
        stops = [
            min(
                self._block_starts[first % block_count] + first // block_count * size,
                token_range.start + token_range.span,
            )
            for token_range, first in zip(ranges, first_blocks, strict=True)
        ]
        head_ids = [
            _list_token_ids(token_range.start, stop, size) for token_range, stop in zip(ranges, stops, strict=True)
        ]
        encoded = tokenizer.encode(tokenizer.decode(head_ids))
        heads = [ids[: token_range.length] for ids, token_range in zip(encoded, ranges, strict=True)]
        middles, tails = [], []
        for token_range, block, position, head in zip(ranges, first_blocks, stops, heads, strict=True):
            end, remaining, parts = token_range.start + token_range.span, token_range.length - len(head), []
            block %= block_count
            while position + self._spans[block] <= end and len(self._tokens[block]) <= remaining:
                parts.append(self._texts[block])
                position += self._spans[block]
                remaining -= len(self._tokens[block])
                block = (block + 1) % block_count
            middles.append("".join(parts))
            tails.append(TokenRange(position % size, min(self._spans[block], end - position), remaining))
        ends = zip(tokenizer.decode(heads), middles, build_texts_directly(tokenizer, tails), strict=True)
        return ["".join(parts) for parts in ends]
