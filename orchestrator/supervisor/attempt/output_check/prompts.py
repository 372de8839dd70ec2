"""Prompts whose continuation any language model copies from the prompt itself."""

import random
import re
from dataclasses import dataclass
from typing import Self

# Common words that are one token in most vocabularies, and that no model associates with each other.
_WORDS = re.findall(
    r"\w+",
    """
    apple basket bridge candle castle cloud copper desert dragon eagle engine forest garden hammer harbor
    island jacket kitchen ladder lemon magnet marble mirror monkey needle ocean orange pencil pepper piano
    planet pocket rabbit river rocket saddle shadow silver spider summer temple thunder ticket tiger tunnel
    valley violet wagon window winter
    """,
)
_PHRASE_WORD_COUNT = 5
_REPETITION_COUNT = 5


@dataclass(frozen=True)
class CopyPrompt:
    words: tuple[str, ...]

    @classmethod
    def create_sample(cls) -> Self:
        """Random words come first, so the prompt shares no cached prefix with a measured one."""
        return cls(tuple(random.sample(_WORDS, _PHRASE_WORD_COUNT)))

    @property
    def completion_text(self) -> str:
        return f"{' '.join(self.words)}. " * _REPETITION_COUNT + self.words[0]

    @property
    def chat_text(self) -> str:
        return f"Repeat these words exactly: {' '.join(self.words)}"

    @property
    def expected_text(self) -> str:
        """Prefill produces the first token, so only the later words show that decode has the right KV cache."""
        return " ".join(self.words[1:])

    def is_copied_in(self, reply: str) -> bool:
        return self.expected_text in " ".join(re.findall("[a-z]+", reply.lower()))


class MonthsPrompt(CopyPrompt):
    """A sequence that even a model too small to copy, such as Pythia-70M, has memorised."""

    @classmethod
    def create_sample(cls) -> Self:
        return cls(("may", "june", "july", "august", "september"))

    @property
    def completion_text(self) -> str:
        return "January, February, March, April, May,"
