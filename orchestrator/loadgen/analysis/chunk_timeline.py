"""Decides which chunks of a reply carried tokens, and whether their arrival times are generation times.

A chunk without text is ambiguous. Engines send one for a special token or a partial UTF-8 sequence, and
servers send one to open a stream, to keep it alive or to give the finish reason. The evidence is the token
count, the text tokenized again, and the gaps between the other chunks.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

# No engine decodes faster than this for one user, so closer chunks were sent together.
_BURST_GAP_S = 0.00025
# A shorter delay is scheduling noise on a busy host.
_MIN_BUFFERING_S = 0.1
_MIN_UNTIMED_WAIT_S = 0.02
# Speculative decoding emits this many tokens in one step: commonly, and at most.
_TYPICAL_STEP_TOKENS, _MAX_STEP_TOKENS = 4, 8
# The largest share of a reply's tokens, or of its TTFT, that its first burst may account for.
_MAX_BURST_SHARE = 0.25
# The first chunks show whether a chunk has several tokens, without tokenizing the whole text again.
_SAMPLE_CHUNKS = 32
# An injected opening may come in parts, such as `<think>` and a newline.
_MAX_OPENING_CHUNKS = 2


class BufferingKind(Enum):
    NONE = auto()
    UNTIMED = auto()
    """All tokens arrived at once, but too few or too early to show buffering. There is no TPOT."""
    FIRST_TOKENS = auto()
    """The first tokens were held back, which inflates TTFT."""
    MOST_TOKENS = auto()
    """So many tokens were held back that neither TTFT nor TPOT is the engine's."""


class ChunkTimeline:
    """One complete reply. `times` are seconds since its request, and `text_ends` byte offsets into `text`."""

    def __init__(
        self, times: NDArray[np.float64], text_ends: NDArray[np.uint32], text: bytes, count_tokens: Callable[[str], int]
    ) -> None:
        self._times = times
        self._text_ends = text_ends
        self._text = text
        self._count_tokens = count_tokens
        self._has_text = text_ends > 0
        self._has_text[1:] = text_ends[1:] > text_ends[:-1]
        self.chunk_count = len(times)
        self.text_chunk_count = int(np.count_nonzero(self._has_text))

    @cached_property
    def text_token_count(self) -> int:
        """The tokens of the text. Each replacement character stands for one token, however it tokenizes."""
        text = self._text.decode()
        return self._count_tokens(text.replace("\ufffd", "")) + text.count("\ufffd")

    def drop_injected_text(self, max_token_count: int) -> ChunkTimeline:
        """Return the stream without the text that a server or a proxy added before or after the tokens.

        Examples are an opening `<think>`, spaces as keep-alives, an echoed prompt and a closing newline. They
        show as more chunks with text than `max_token_count`, together with a pause at that end.
        """
        surplus = self.text_chunk_count - max_token_count
        if surplus <= 0 or max_token_count < _TYPICAL_STEP_TOKENS:
            return self
        indices = np.flatnonzero(self._has_text)
        times, text_ends = self._times[indices], self._text_ends[indices]
        gaps = np.diff(times)
        chunk_gap_s = float(np.median(gaps))
        is_pause = gaps > max(2 * chunk_gap_s, _MIN_UNTIMED_WAIT_S)
        # A parser may split one token into chunks that arrive together, which explains as much of the surplus.
        unexplained = surplus - int(np.count_nonzero(gaps[_MAX_OPENING_CHUNKS - 1 :] <= chunk_gap_s / 4))
        leading_count = 0
        for index in np.flatnonzero(is_pause[:surplus]):
            is_opening = index < _MAX_OPENING_CHUNKS or self._text[: text_ends[index]].isspace()
            if is_opening and (index < unexplained or times[0] < min(chunk_gap_s, gaps[index] / 4)):
                leading_count = int(index) + 1
        has_trailer = bool(is_pause[-1]) and unexplained > leading_count
        start = indices[leading_count - 1] + 1 if leading_count else 0
        stop = indices[-1] if has_trailer else self.chunk_count
        offset = self._text_ends[start - 1] if start else 0
        text = self._text[offset : self._text_ends[stop - 1]]
        return ChunkTimeline(self._times[start:stop], self._text_ends[start:stop] - offset, text, self._count_tokens)

    def measure_token_times(self, token_count: int) -> tuple[NDArray[np.float64], BufferingKind]:
        """Return the arrival times of the chunks that carried the `token_count` tokens, and their buffering."""
        times, text_ends = self._times, self._text_ends
        if self.text_chunk_count < self.chunk_count > 1:
            selected = self._select_token_chunks(max(token_count, 1))
            times, text_ends = times[selected], text_ends[selected]
        return times, self._detect_buffering(times, text_ends, token_count)

    def _select_token_chunks(self, token_count: int) -> NDArray[np.intp]:
        times, has_text = self._times, self._has_text
        gaps = times[1:] - times[:-1]
        text_indices = np.flatnonzero(has_text)
        first_text, last_text = text_indices[[0, -1]] if len(text_indices) else (len(times) - 1, 0)
        reference_gaps = gaps[first_text:last_text] if last_text > first_text else gaps
        chunk_gap_s = float(np.sort(reference_gaps)[(len(reference_gaps) - 1) // 2])
        token_gap_s = chunk_gap_s * min(1.0, len(times) / token_count)
        first, last = 0, len(times) - 1

        def count_surplus() -> int:
            return last - first + 1 - token_count

        # An empty chunk that arrives together with its neighbour is framing, unless each chunk is one token.
        if count_surplus() and last > last_text and gaps[last - 1] <= token_gap_s / 2:
            last -= 1
        if count_surplus() and first < min(first_text, last) and gaps[first] <= token_gap_s / 2:
            first += 1

        # There cannot be more chunks with tokens than tokens. The end with the irregular gap goes first.
        had_surplus = count_surplus() > 0
        while count_surplus() > 0 and (first < first_text or last > last_text):
            is_last_late = gaps[last - 1] > 2 * chunk_gap_s
            is_first_early = first < first_text and (gaps[first] > 2 * chunk_gap_s or times[first] < token_gap_s)
            if last > last_text and (first >= first_text or is_last_late or not is_first_early):
                last -= 1
            else:
                first += 1

        if count_surplus() == 0:
            # The counts can agree by accident, with one framing chunk and one chunk of two tokens.
            first_irregular = first < min(first_text, last) and gaps[first] > 2 * chunk_gap_s
            last_irregular = last > max(last_text, first) and gaps[last - 1] > 2 * chunk_gap_s
            has_empty_end = first < first_text or last > last_text
            is_suspect = has_empty_end and (had_surplus or first_irregular or last_irregular)
            if is_suspect and self._text.isascii() and self.text_token_count == token_count:
                first, last = first_text, last_text
        elif count_surplus() < 0:
            # No forward pass completes in less than the time for one token.
            while first < min(first_text, last) and times[first] < token_gap_s:
                first += 1
            if len(text_indices) and first < first_text and self._starts_with_ascii_word():
                first = max(first, first_text - max(0, token_count - self.text_token_count))
            if len(text_indices) and last > last_text:
                last = self._find_last_token_chunk(token_count, last_text, last, chunk_gap_s)

        selected = np.arange(first, last + 1)
        keepalive_indices = np.flatnonzero(~has_text[selected])[: max(0, count_surplus())]
        return np.delete(selected, keepalive_indices)

    def _starts_with_ascii_word(self) -> bool:
        """A detokenizer holds back a word only until its multi-byte character is complete."""
        return b"".join(self._text.split(maxsplit=1)[:1]).isascii()

    def _find_last_token_chunk(self, token_count: int, last_text: int, last: int, chunk_gap_s: float) -> int:
        """For chunks of several tokens, of which those after `last_text` have no text."""
        textless_tokens = token_count - self.text_token_count
        if textless_tokens == 0 or (textless_tokens < 0 and self._text.isascii()):
            return last_text
        token_gap_s = chunk_gap_s * min(1.0, self.text_chunk_count / max(1, self.text_token_count))
        max_gap_s = 2 * max(chunk_gap_s, textless_tokens * token_gap_s)
        # A chat server may send nothing for a long run of special tokens, and then only the finish reason.
        is_mostly_text = textless_tokens < _MAX_BURST_SHARE * token_count
        return last - 1 if is_mostly_text and self._times[last] - self._times[last - 1] > max_gap_s else last

    def _has_undelivered_tokens(self, times: NDArray[np.float64], token_count: int) -> bool:
        """Each chunk is one token, and neither chunks nor pauses account for the rest: hidden reasoning, say."""
        chunk_count, min_delivered = len(times), (1 - _MAX_BURST_SHARE) * token_count
        if not _MAX_STEP_TOKENS <= chunk_count < min_delivered:
            return False
        sample = self._text[: self._text_ends[:_SAMPLE_CHUNKS][-1]]
        # Runs of one character merge when they are tokenized again, so only words count as evidence.
        return (
            chunk_count <= self.text_chunk_count + 1
            and chunk_count / 2 <= len(self._text.split()) <= 1.1 * chunk_count + 1
            and times[-1] - times[0] < min_delivered * float(np.median(np.diff(times)))
            and self._count_tokens(sample.decode()) <= 1.25 * _SAMPLE_CHUNKS
            and abs(self.text_token_count - chunk_count) <= 1 + chunk_count / 10
        )

    def _detect_buffering(
        self, times: NDArray[np.float64], text_ends: NDArray[np.uint32], token_count: int
    ) -> BufferingKind:
        ttft_s, span_s = float(times[0]), float(times[-1] - times[0])
        if span_s <= _BURST_GAP_S * (len(times) - 1):
            if token_count > _TYPICAL_STEP_TOKENS and ttft_s > _MIN_BUFFERING_S:
                return BufferingKind.MOST_TOKENS
            return BufferingKind.UNTIMED if ttft_s > _MIN_UNTIMED_WAIT_S or not span_s else BufferingKind.NONE
        if ttft_s <= _MIN_BUFFERING_S:
            return BufferingKind.NONE
        if self._has_undelivered_tokens(times, token_count):
            return BufferingKind.MOST_TOKENS

        burst_chunks = int(np.flatnonzero(times - ttft_s <= _BURST_GAP_S * np.arange(len(times)))[-1]) + 1
        burst_text = self._text[: text_ends[burst_chunks - 1]]
        max_burst_tokens = min(token_count - (len(times) - burst_chunks), len(burst_text) + burst_chunks - 1)
        if max_burst_tokens <= _TYPICAL_STEP_TOKENS:
            return BufferingKind.NONE
        burst_tokens = min(max_burst_tokens, max(burst_chunks, self._count_tokens(burst_text.decode())))
        later_tokens = token_count - burst_tokens
        delay_s = min(ttft_s, (burst_tokens - 1) * span_s / later_tokens)
        if burst_tokens <= _TYPICAL_STEP_TOKENS or delay_s <= _MIN_BUFFERING_S:
            return BufferingKind.NONE

        # With `stream-interval` or speculative decoding, the first chunk is no larger than the later ones.
        later_bursts = max(1, int(np.count_nonzero(np.diff(times[burst_chunks - 1 :]) > _BURST_GAP_S)))
        is_irregular = burst_chunks > _MAX_STEP_TOKENS or burst_tokens > 2 * later_tokens / later_bursts
        if burst_tokens > _MAX_BURST_SHARE * token_count and (is_irregular or burst_tokens > _MAX_STEP_TOKENS):
            return BufferingKind.MOST_TOKENS
        return (
            BufferingKind.FIRST_TOKENS if is_irregular and delay_s > _MAX_BURST_SHARE * ttft_s else BufferingKind.NONE
        )
