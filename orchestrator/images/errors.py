"""Errors of image and model preparation, and their serialized form for other processes."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from orchestrator.model.errors import SlurmserveError

DISK_FULL_HINT = "Free some space, for example with `slurmserve images prune`, and submit again."


class ImageError(SlurmserveError):
    """An image or a model could not be prepared. `transient` means that a later retry may succeed."""

    code = "image"

    def __init__(self, what: str, *, where: str = "", hint: str = "", transient: bool = False) -> None:
        super().__init__(what, where=where, hint=hint)
        self.transient = transient


class SerializedImageError(Struct, frozen=True):
    what: str
    where: str
    hint: str
    transient: bool

    def to_error(self) -> ImageError:
        return ImageError(self.what, where=self.where, hint=self.hint, transient=self.transient)


@contextmanager
def convert_os_errors() -> Iterator[None]:
    """Re-raise an OSError as an ImageError."""
    try:
        yield
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise ImageError(
            error.strerror or str(error),
            where=str(error.filename or ""),
            hint=DISK_FULL_HINT if is_disk_full else "",
            transient=error.errno == errno.ESTALE,
        ) from error
