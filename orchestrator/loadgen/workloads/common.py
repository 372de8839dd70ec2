"""Functions that all workloads share: prompt encoding, and drawing lengths and arrival times."""

import hashlib
from bisect import bisect_left

import msgspec
import numpy as np

from orchestrator.loadgen.prompts.prompt_salt import SALT_WORD_COUNT
from orchestrator.loadgen.prompts.request_file import RequestSpec


def encode_message(role: str, content: str) -> bytes:
    return msgspec.json.encode({"role": role, "content": content})


def compute_prompt_key(prompt: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(prompt, digest_size=8).digest(), signed=True)


def measure_common_prefix[T: (str, bytes)](first: T, second: T) -> int:
    """Return the length of the common prefix. It uses bisection, since prompts may share megabytes."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: not second.startswith(first[:length]))


def draw_lengths(random: np.random.RandomState, max_length: int, ratio: float, count: int) -> list[int]:
    min_length = int(max_length * ratio) if max_length > 1 else 1
    lengths: list[int] = random.randint(min_length, max_length + 1, size=count).clip(min=1).tolist()
    return lengths


def draw_arrivals(random: np.random.RandomState, count: int) -> list[float]:
    """Return `count` arrival times of a Poisson process of rate 1, from 0, drawn as sa-bench draws them."""
    return [0.0, *random.standard_gamma(1.0, size=count - 1).cumsum().tolist()]


def mark_salt_range(request: RequestSpec, start: int, replaced: str, word_count: int) -> RequestSpec:
    """Return `request` marked so that a salt of `word_count` words replaces the text `replaced` at byte `start`."""
    end = start + measure_encoded_size(replaced)
    return request._replace(salt_start=start, salt_end=end, salt_words=min(word_count, SALT_WORD_COUNT))


def measure_encoded_size(text: str) -> int:
    """Return the size in bytes of `text` inside a JSON string."""
    return len(msgspec.json.encode(text)) - 2


def find_content_start(role: str) -> int:
    """Return the byte offset of the content in an encoded message with `role`."""
    return len(encode_message(role, "")) - len(b'"}')
