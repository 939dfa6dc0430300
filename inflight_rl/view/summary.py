"""A run's status once, as a row of JSON or as text."""

import sys
import time

from rich.console import Console

from contracts.store.folder import RunFolder
from inflight_rl.view.follower import Follower
from inflight_rl.view.limit import find_limit
from inflight_rl.view.picture import picture, seconds_left


def status_row(folder: RunFolder) -> dict[str, object]:
    keys = ("role", "pid", "host", "name", "state", "restarts", "waiting")
    processes = [{key: getattr(process, key) for key in keys} for process in folder.processes.alive()]
    row: dict[str, object] = {"step": folder.weights.newest(), "processes": processes}
    if processes or folder.starts.newest():  # a folder of batches alone has no config
        look = Follower(folder).look(time.monotonic())
        row["problems"] = look.problems
        if processes:
            row |= {"seconds_left": seconds_left(look), "limit": find_limit(look)}
    return row


def print_status(folder: RunFolder) -> None:
    look, console = Follower(folder).look(time.monotonic()), Console(width=None if sys.stdout.isatty() else 120)
    for line in picture(look, console, sys.maxsize)[1:]:
        console.print(line)
    for process in look.processes:
        if process.pid:
            name = "" if process.name == process.role else f"  {process.name!r}"
            print(f"  {process.role:<13}pid {process.pid} on {process.host}{name}")
