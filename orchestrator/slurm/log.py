"""This package's logger. It is seldom used, and structlog is slow to import."""

import sys
from typing import Any

lazy import structlog


def get_logger() -> Any:
    # Commands use the client without setting up logging, and their stdout is data.
    if not structlog.is_configured():
        structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))
    return structlog.get_logger()
