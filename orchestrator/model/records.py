"""`replace` for both kinds of record, msgspec Structs and dataclasses.

Defining a dataclass takes half a millisecond, so the many records that `plan` and `check` load are Structs. The
others are dataclasses, for which FastAPI can generate a schema. A dataclass that is stored needs `slots=True`:
otherwise msgspec does not set a default that an older file lacks, and omits that field when it encodes the record.
"""

from typing import TYPE_CHECKING, Any
lazy import dataclasses

from msgspec import Struct, structs

__all__ = ["replace"]

if TYPE_CHECKING:
    # mypy checks the names and types of the changes for this one function, and for both kinds.
    from dataclasses import replace  # noqa: TID251
else:

    def replace(record: Any, /, **changes: Any) -> Any:
        """Return a copy of a Struct or a dataclass with `changes` applied."""
        if isinstance(record, Struct):
            return structs.replace(record, **changes)
        return dataclasses.replace(record, **changes)  # noqa: TID251
