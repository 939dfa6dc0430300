"""Progress of something that takes a while, as a line of text."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from inflight_common.runtime.doing import Doing, current, logging_progress
from inflight_common.text import printable


def bar(share: float, width: int, ascii_only: bool) -> Text:
    """Done and undone differ in shape too, for terminals without colour."""
    done, undone = "#-" if ascii_only else "━─"
    filled = round(min(max(share, 0.0), 1.0) * width)
    return Text.assemble((done * filled, "cyan"), (undone * (width - filled), "dim"))


def describe_doing(doing: Doing, bar_width: int, ascii_only: bool) -> Text:
    if not doing.what:
        return Text()
    shown = [bar((doing.done or 0) / doing.total, bar_width, ascii_only)] if doing.total else []
    return Text(" ").join([Text(printable(doing.what)), *shown, Text(doing.extent)])


@contextmanager
def showing_progress() -> Iterator[None]:
    """Of this process, on standard error: a bar in a terminal, and elsewhere a line now and then."""
    console = Console(file=sys.stderr, soft_wrap=True)
    if sys.stderr.isatty() and not console.is_dumb_terminal:

        def line() -> Text:
            return describe_doing(current(), 20, console.options.ascii_only)

        with Live(console=console, get_renderable=line, transient=True, refresh_per_second=4, redirect_stdout=False):
            console.show_cursor()
            yield
        return
    with logging_progress():
        yield
