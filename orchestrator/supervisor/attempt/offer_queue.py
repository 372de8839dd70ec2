"""The queue of jobs that the daemon offers to this allocation."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from orchestrator.model.attempt import AttemptSpec
from orchestrator.model.codec import FormatError, decode_json
from orchestrator.model.layout import AttemptDirectory

_POLL_INTERVAL_S = 2.0


def _read_attempt_directory(offer: Path) -> AttemptDirectory:
    return AttemptDirectory(Path(offer.read_text().rstrip("\n")))


class OfferQueue:
    """A directory with one file for each offer. An allocation that is not shared has no such directory."""

    def __init__(self, owner_directory: AttemptDirectory) -> None:
        self._owner_directory = owner_directory

    def list_pending(self) -> list[Path]:
        with contextlib.suppress(OSError):
            return sorted(self._owner_directory.offers_directory.glob("[!.]*"))
        return []

    def take_next(self) -> AttemptDirectory | None:
        for offer in self.list_pending():
            # The daemon may withdraw an offer at any moment.
            with contextlib.suppress(OSError):
                return _read_attempt_directory(
                    offer.rename(self._owner_directory.accepted_offers_directory / offer.name)
                )
        return None

    async def preview_pending(self, on_offer: Callable[[AttemptSpec], None]) -> None:
        """Call `on_offer` once for each pending offer, without taking it. Runs until cancelled."""
        previewed: set[Path] = set()
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            for offer in self.list_pending():
                if offer not in previewed:
                    with contextlib.suppress(OSError, FormatError):
                        on_offer(decode_json(_read_attempt_directory(offer).spec_file.read_bytes(), AttemptSpec))
                        previewed.add(offer)
