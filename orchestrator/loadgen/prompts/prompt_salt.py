"""Keeps a prompt out of the server's prefix cache by changing its first tokens, which needs no flush."""

import contextlib
import hashlib
import os
import time
from array import array
from collections.abc import Sequence
from pathlib import Path

import msgspec

from orchestrator.loadgen.prompts.request_file import RequestSpec
from orchestrator.model.load import LoadSpec

SALT_WORD_COUNT = 4
# With a space before it, each is one token in the common vocabularies.
_WORDS = (
    b"the of and to in is that for it as was with be by on not he this are or his from at which but have an "
    b"had they you were their one all we can her has there been if more when will would who so no she other "
    b"its may these what them than some him time into only do such out"
).split()
# A hit on a shorter prompt saves less than two cache blocks.
_MIN_PERSISTED_TOKENS = 32
_HISTORY_EXPIRY_S = 24 * 3600


class PromptSalt(msgspec.Struct, frozen=True):
    """The changes that one pass makes to its prompts."""

    mask: bytes
    """One byte per request: whether its prompt is salted."""
    per_key: bool
    """Whether the words depend on the request's key. If not, prefixes that are shared by design stay shared."""
    nonce: int = msgspec.field(default_factory=lambda: int.from_bytes(os.urandom(4)))

    def apply_to_prompt(self, index: int, request: RequestSpec, prompt: bytes) -> bytes:
        if not (self.mask[index] and request.salt_words):
            return prompt
        value = self.nonce + (request.key if self.per_key else 0)
        words = b"".join(
            b" " + _WORDS[value // len(_WORDS) ** digit % len(_WORDS)] for digit in range(request.salt_words)
        )
        separator = b"\\n" if request.salt_start == request.salt_end else b""
        return b"".join((prompt[: request.salt_start], words, separator, prompt[request.salt_end :]))

    def count_added_tokens(self, index: int, request: RequestSpec) -> int:
        is_inserted = self.mask[index] and request.salt_words and request.salt_start == request.salt_end
        return request.salt_words + 1 if is_inserted else 0


def create_salt(load: LoadSpec, mask: bytes) -> PromptSalt:
    return PromptSalt(mask, per_key=load.workload == "random")


class PromptHistory:
    """The keys of the prompts that a server has received unchanged.

    With a `directory`, they are shared with later runs against the same `server`, until a day passes without one.
    """

    def __init__(self, directory: Path | None, server: str) -> None:
        self._keys: set[int] = set()
        self._dataset_paths: set[str] = set()
        self._path = directory and directory / hashlib.sha256(server.encode()).hexdigest()[:32]
        if self._path:
            # Without the file, a cached prompt is still detected after the measurement.
            with contextlib.suppress(OSError):
                if time.time() - self._path.stat().st_mtime > _HISTORY_EXPIRY_S:
                    self._path.unlink()
                data = self._path.read_bytes()
                self._keys.update(array("q", data[: len(data) // 8 * 8]))

    def select_salted(self, load: LoadSpec, requests: Sequence[RequestSpec]) -> bytes:
        """Return a `PromptSalt.mask` that selects the possibly cached prompts, and record the others as sent."""
        mask = bytes(request.key in self._keys for request in requests)
        # Rows of one file share prefixes, so either all prompts of a pass are salted or none.
        if load.workload != "random" and (any(mask) or load.dataset_path in self._dataset_paths):
            mask = b"\1" * len(requests)
        if load.dataset_path:
            self._dataset_paths.add(load.dataset_path)
        unchanged = [request for request, is_salted in zip(requests, mask, strict=True) if not is_salted]
        self._keys.update(request.key for request in unchanged)
        if self._path:
            keys = array("q", {each.key for each in unchanged if each.prompt_len >= _MIN_PERSISTED_TOKENS})
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                with self._path.open("ab") as file:
                    file.write(keys.tobytes())
                self._path.touch()
        return mask
