"""An error or warning about a recipe, found before any node is allocated."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    recipe: str
    variant: str | None = None
    line: int | None = None
    rule: str
    severity: Literal["error", "warning", "note"]
    """A note is about a deliberate setting that a reader of the results must know of."""
    message: str
    """The predicted failure."""
    fix: str = ""
    waived: bool = False

    @property
    def is_blocking(self) -> bool:
        """Whether this finding rejects the submission."""
        return self.severity == "error" and not self.waived

    def __str__(self) -> str:
        location = f"{self.recipe}:{self.line}" if self.line else self.recipe
        text = f"{location}: {'waived ' * self.waived}{self.severity}: {self.message} [{self.rule}]"
        return f"{text}\n  {self.fix}" if self.fix else text
