"""A terminal region that is redrawn in place, below the scrolling output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import click
lazy from rich.console import Console, Group
lazy from rich.live import Live
lazy from rich.text import Text

from orchestrator.cli.views.text import supports_styling


class LiveDisplay:
    """Without `live` (on a pipe, or under NO_COLOR), `redraw` does nothing."""

    def __init__(self, output: TextIO, live: Live | None) -> None:
        self._output = output
        self._live = live

    @property
    def is_interactive(self) -> bool:
        return self._live is not None

    def print_line(self, text: str) -> None:
        if self._live is None:
            click.echo(text, self._output)
        else:
            self._live.console.print(Text.from_ansi(text), soft_wrap=True)

    def redraw(self, text: str) -> None:
        if self._live is not None:
            self._live.update(Group(Text.from_ansi(text, no_wrap=True, overflow="ellipsis")), refresh=True)


@contextmanager
def open_live_display(output: TextIO, *, allow_redraw: bool = True) -> Iterator[LiveDisplay]:
    if not (allow_redraw and supports_styling(output)):
        yield LiveDisplay(output, None)
        return
    with Live(console=Console(file=output), auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield LiveDisplay(output, live)
