"""The daemon's own log: JSON lines, rotated by size."""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

import structlog
from structlog.typing import Processor

_MAX_FILE_BYTES = 10 * 2**20
_BACKUP_COUNT = 5


def configure_logging(path: Path, *, echo: bool, file_bytes: int = _MAX_FILE_BYTES) -> None:
    """Send the log records of slurmserve and its libraries to `path`, and with `echo` also to standard error."""
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        # Plain text, since structured tracebacks include local variables, which can contain secrets.
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
    )
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=processors, processor=structlog.processors.JSONRenderer()
    )
    handlers: list[logging.Handler] = [RotatingFileHandler(path, maxBytes=file_bytes, backupCount=_BACKUP_COUNT)]
    if echo:
        handlers.append(logging.StreamHandler())
    for handler in handlers:
        handler.setFormatter(formatter)
    # At INFO, httpx logs each URL, and a webhook's URL is a credential.
    logging.basicConfig(handlers=handlers, level=logging.WARNING, force=True)
    logging.getLogger("orchestrator").setLevel(logging.INFO)
    logging.captureWarnings(True)
