"""A part that does no work, to test its supervisor: `python -m testkit.idle_part ROLE RUN FATE...`.

Each life meets the next fate, and the last one repeats. A part that is "idle" ends well once `RUN/done` exists.
"""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from contracts.store.folder import RunFolder
from inflight_common import errors
from inflight_common.runtime.process import python_command, run_main, supervision
from inflight_common.runtime.stopping import stop
from inflight_common.runtime.vitals import vitals
from inflight_rl.supervisor.part import Part


@dataclass(frozen=True)
class IdlePart(Part):
    @property
    def command(self):
        return python_command("testkit.idle_part", self.role, *self.arguments)


def live(role, run, *fates):
    folder, restarts = RunFolder(Path(run)), supervision()[1]
    fate, name = fates[min(restarts, len(fates) - 1)], os.environ.get("IDLE_NAME", role)
    with (folder.path / "lives").open("a") as file:
        file.write(name + "+wave" * ("wave" in sys.modules) + "\n")  # it is loaded only in a fork of a preloader
    if fate == "stop-early":
        signal.raise_signal(signal.SIGSTOP)
    if fate == "raise-early":
        raise KeyError("a bug")
    with folder.processes.hold(role, name):
        vitals.running()
        vitals.beat()
        if fate.startswith("step"):
            folder.weights.folder(folder.weights.newest() + 1).mkdir(parents=True)
        if fate == "hang":
            time.sleep(1000)
        if fate == "raise":
            raise KeyError("a bug")
        if fate == "raise-in-task":
            raise ExceptionGroup("tasks", [ExceptionGroup("inner tasks", [AssertionError("two\nlines")])])
        if fate.endswith("Error"):
            raise getattr(errors, fate)("its own words")
        if (number := fate.removeprefix("step-")).startswith("SIG"):
            signal.raise_signal(signal.Signals[number])
        if fate.startswith("save"):
            _save_on_a_stop(folder, int(fate.removeprefix("save-")))
        if fate.endswith("leave"):
            return
        if fate.endswith("finish"):
            (folder.path / "done").touch()
        while role == "inference" or not (folder.path / "done").exists():
            vitals.beat()
            time.sleep(0.02)


def _save_on_a_stop(folder, pieces):
    """Ten pieces a second, and then it hangs."""
    staged = folder.checkpoints / ".staging-1"
    staged.mkdir(parents=True)
    with stop.deferred():
        os.kill(int(os.environ["SUPERVISOR"]), int(os.environ["SIGNAL"]))
        for piece in range(pieces):
            (staged / str(piece)).write_text("piece")
            time.sleep(0.1)
        time.sleep(1000)


if __name__ == "__main__":
    run_main(sys.argv[1], lambda: live(*sys.argv[1:]))
