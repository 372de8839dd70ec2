"""The supervisor's internal log, for messages that are not job events: JSON lines on the batch script's output."""

import functools

lazy import structlog
lazy from structlog.typing import FilteringBoundLogger


@functools.cache
def get_logger() -> FilteringBoundLogger:
    """Configure structlog on first use. Importing it takes 0.1 s, during which the GPUs would be idle."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    )
    logger: FilteringBoundLogger = structlog.get_logger()
    return logger
