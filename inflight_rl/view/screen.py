"""The part of a terminal that the view draws on."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from inflight_rl.view.follower import RunState
from inflight_rl.view.layout import render


class Screen:
    """It sets no mode and leaves the cursor visible, so even `kill -9` leaves a sane terminal."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._console = Console(file=stream, force_terminal=True, force_interactive=True, force_jupyter=False)
        self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)

    def __enter__(self) -> Self:
        with self._console:
            self._live.start()
            self._console.show_cursor()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def draw(self, run: RunState, above: Sequence[str] = ()) -> None:
        with suppress(OSError):
            columns, lines = os.get_terminal_size(self._stream.fileno())
            self._console.size = (columns or 80, lines or 24)
        self._live.update(Group(*render(run, self._console, max(self._console.height - 1, 1))))
        if above:
            self._console.print(Text("\n").join(Text(line, _style(line)) for line in above), soft_wrap=True)
        else:
            self._live.refresh()


def _style(line: str) -> str:
    """The lines come through a pipe, so they have no colours of their own."""
    return "red" if ": error: " in line else "yellow" if ": warning: " in line else ""
