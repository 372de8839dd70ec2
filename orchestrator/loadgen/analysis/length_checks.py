"""Checks that the server processed and generated as many tokens as each request stated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from orchestrator.loadgen.analysis.chunk_timeline import ChunkTimeline
from orchestrator.loadgen.prompts.request_file import RequestSpec
from orchestrator.model.load import LoadSpec

INPUT_TOLERANCE = 0.1
_INPUT_SLACK_TOKENS = {"completions": 8, "chat": 64}
_SAMPLE_SIZE = 16
# Generated text does not tokenize to exactly the tokens that produced it.
_RETOKENIZATION_TOLERANCE = 0.2
# The last step of speculative decoding may pass `max_tokens`.
_MAX_OVERSHOOT_TOKENS = 8


class OutputLength(NamedTuple):
    token_count: int
    is_short: bool
    is_long: bool


def measure_output_length(
    stream: ChunkTimeline, max_tokens: int, *, reported: int | None, hit_length: bool
) -> OutputLength:
    """`reported` is the server's `completion_tokens`. Without it, the text and the chunks are counted."""
    max_count = max_tokens + min(max_tokens, _MAX_OVERSHOOT_TOKENS)
    margin = _RETOKENIZATION_TOLERANCE * max_tokens
    # A gateway may fill usage with zeros, or give each chunk's own count in place of the total.
    is_placeholder = reported is not None and reported <= 1 and stream.text_chunk_count > 2 * reported + 1
    if reported is not None and not is_placeholder:
        is_underreported = stream.text_chunk_count > max_count and stream.text_token_count > max_count + margin
        return OutputLength(reported, reported < max_tokens, reported > max_count or is_underreported)
    count = max(stream.text_token_count, stream.text_chunk_count)
    if hit_length and stream.text_chunk_count <= max_tokens <= stream.chunk_count and count <= max_tokens + margin:
        return OutputLength(max_tokens, False, False)
    is_exact = not hit_length or stream.text_token_count == stream.text_chunk_count
    return OutputLength(count, count < max_tokens - (0 if is_exact else margin), count > max_count + margin)


@dataclass(frozen=True)
class InputLengthChecker:
    """A request's `prompt_len` is nominal, so a prompt is tokenized again before a mismatch is reported."""

    load: LoadSpec
    requests: Sequence[RequestSpec]
    read_prompt: Callable[[int], bytes]
    count_tokens: Callable[[str], int]

    def find_mismatch(self, reported: Mapping[int, int]) -> str | None:
        """Describe the first mismatch, or return None. `reported` maps request indices to `prompt_tokens`."""
        requests = self.requests
        indices = [index for index in reported if not requests[index].includes_history]
        indices.sort(key=lambda index: reported[index] / max(1, requests[index].prompt_len))
        return (
            self._find_truncated_prompt(reported, indices)
            or self._find_truncated_history(reported)
            or self._find_inflated_prompts(reported, indices)
        )

    def _find_truncated_prompt(self, reported: Mapping[int, int], indices: list[int]) -> str | None:
        suspects = indices[:_SAMPLE_SIZE]
        if self.load.workload == "dataset":
            # A data set's lengths may be estimates, which cannot show truncation.
            suspects += sorted(indices, key=reported.__getitem__)[-_SAMPLE_SIZE:]
        else:
            suspects = [each for each in suspects if _is_short(reported[each], self.requests[each].prompt_len)]
        for index in suspects:
            if _is_short(reported[index], sent := self._count_sent_tokens(index)):
                return f"the server counted {reported[index]} tokens for a prompt of {sent}"
        return None

    def _find_truncated_history(self, reported: Mapping[int, int]) -> str | None:
        """A template may drop the reasoning from earlier replies, so only the new message is certain."""
        for index, count in reported.items():
            request, previous = self.requests[index], self.requests[index - 1]
            if request.includes_history and index - 1 in reported:
                added = request.prompt_len - previous.prompt_len - previous.output_len
                if _is_short(growth := count - reported[index - 1], added):
                    return f"the server's count of a session grew by {growth} tokens for a turn of {added}"
        return None

    def _find_inflated_prompts(self, reported: Mapping[int, int], indices: list[int]) -> str | None:
        """Only the random workload is labelled with the length of the whole prompt, template included."""
        if self.load.workload != "random" or not indices:
            return None
        index, is_chat = indices[len(indices) // 2], self.load.endpoint == "chat"
        request, slack = self.requests[index], _INPUT_SLACK_TOKENS[self.load.endpoint]
        template_tokens = round(request.shared_fraction * request.prompt_len) if is_chat else 0
        max_expected = (reported[index] - slack) / (1 + INPUT_TOLERANCE)
        if request.prompt_len >= max_expected or (is_chat and not template_tokens):
            return None
        sent = self._count_sent_tokens(index) + template_tokens
        return f"the server counted {reported[index]} tokens for a prompt of {sent}" if sent < max_expected else None

    def _count_sent_tokens(self, index: int) -> int:
        """Count the prompt's tokens. For chat it is a lower bound, since a template may trim or rewrite messages."""
        parts = msgspec.json.decode(b"[%b]" % self.read_prompt(index))
        if isinstance(parts[0], str):
            return self.count_tokens(parts[0])
        contents = (part.get("content") for part in parts if part.get("role") in ("system", "user"))
        return sum(self.count_tokens(content.strip()) for content in contents if isinstance(content, str))


def _is_short(actual: int, expected: int) -> bool:
    return actual < (1 - INPUT_TOLERANCE) * expected - _INPUT_SLACK_TOKENS["completions"]
