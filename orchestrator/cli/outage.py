"""Keeps a command following a job while the login node is unreachable."""

import time
from collections.abc import Callable

from orchestrator.cli.views.text import sanitize_text
from orchestrator.host.base import HostUnreachableError

_RETRY_DELAY_S = 1.0


class OutageHandler:
    """A reusable context manager that suppresses HostUnreachableError, sleeps, and warns once per outage."""

    def __init__(self, print_warning: Callable[[str], None]) -> None:
        self.is_ongoing = False
        self._print_warning = print_warning

    def __enter__(self) -> None:
        return None

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        was_ongoing, self.is_ongoing = self.is_ongoing, isinstance(error, HostUnreachableError)
        if isinstance(error, HostUnreachableError):
            if not was_ongoing:
                self._print_warning(
                    f"warning: the login node is out of reach ({sanitize_text(error.what)}); still following"
                )
            time.sleep(_RETRY_DELAY_S)
        return self.is_ongoing
