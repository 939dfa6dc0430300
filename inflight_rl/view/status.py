"""A run's status: once, as a row of JSON or as text, or for as long as it runs."""

import sys
import time

from rich.console import Console

from contracts.store.folder import RunFolder
from inflight_common.text import printable
from inflight_rl.view.follower import Follower
from inflight_rl.view.layout import render, seconds_left
from inflight_rl.view.limit import find_limit
from inflight_rl.view.screen import Screen
from inflight_rl.view.terminal import INTERVAL_S, can_draw
from orchestrator.scheduling.reporting.progress import step_line


def status_row(folder: RunFolder) -> dict[str, object]:
    keys = ("role", "pid", "host", "name", "state", "restarts", "waiting")
    processes = [{key: getattr(process, key) for key in keys} for process in folder.processes.alive()]
    row: dict[str, object] = {"step": folder.weights.newest(), "processes": processes}
    if processes or folder.starts.newest():  # a folder of batches alone has no config
        run = Follower(folder).poll(time.monotonic())
        row |= {"step": run.step, "problems": run.problems}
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


def watch(folder: RunFolder) -> None:
    """It outlasts a run that is stopped, since that may be a job which waits in a queue."""
    follower = Follower(folder)
    if can_draw():
        with Screen(sys.stdout) as screen:
            while not (run := follower.poll(time.monotonic())).finished:
                screen.draw(run)
                time.sleep(INTERVAL_S)
            screen.draw(run)
        return
    run, warned = follower.poll(time.monotonic()), set[tuple[str, str]]()
    rows = run.recent[-1:]
    while True:
        for row in rows:
            print(printable(step_line(run.config, row)), flush=True)
        for entry in run.warnings:
            if (entry.time, entry.message) not in warned:
                print(f"{entry.time[11:19]} {entry.level.lower()}: {printable(entry.message)}", file=sys.stderr)
        if run.finished:
            return
        warned = {(entry.time, entry.message) for entry in run.warnings}
        time.sleep(INTERVAL_S)
        shown, run = run.step, follower.poll(time.monotonic())
        rows = [row for row in run.recent if row["step"] > shown]
