"""`rl status --watch`. It outlasts a run that is stopped, since that may be a job which waits in a queue."""

import sys
import time

from contracts.store.folder import RunFolder
from inflight_common.text import printable
from inflight_rl.view.follower import Follower
from inflight_rl.view.screen import Screen
from inflight_rl.view.terminal import INTERVAL_S, can_draw
from orchestrator.scheduling.reporting.progress import step_line


def watch(folder: RunFolder) -> None:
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
