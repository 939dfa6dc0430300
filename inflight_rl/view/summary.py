"""A run's status once, as a row of JSON or as text."""

import sys
import time

from rich.console import Console

from contracts.store.folder import RunFolder
from inflight_rl.view.follower import Follower
from inflight_rl.view.layout import render, seconds_left
from inflight_rl.view.limit import find_limit


def status_row(folder: RunFolder) -> dict[str, object]:
    keys = ("role", "pid", "host", "name", "state", "restarts", "waiting")
    processes = [{key: getattr(process, key) for key in keys} for process in folder.processes.alive()]
    row: dict[str, object] = {"step": folder.weights.newest(), "processes": processes}
    if processes or folder.starts.newest():  # a folder of batches alone has no config
        run = Follower(folder).poll(time.monotonic())
        row["problems"] = run.problems
        if processes:
            row |= {"seconds_left": seconds_left(run), "limit": find_limit(run)}
    return row


def print_status(folder: RunFolder) -> None:
    run, console = Follower(folder).poll(time.monotonic()), Console(width=None if sys.stdout.isatty() else 120)
    for line in render(run, console, sys.maxsize)[1:]:
        console.print(line)
    for process in run.processes:
        if process.pid:
            name = "" if process.name == process.role else f"  {process.name!r}"
            print(f"  {process.role:<13}pid {process.pid} on {process.host}{name}")
