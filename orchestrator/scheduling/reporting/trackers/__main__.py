"""Run with the arguments NAME RUN, it prints signs of life, and sends until its input closes.

The config comes as the first line of that input.
"""

import importlib
import json
import os
import select
import sys
from pathlib import Path

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.process import run_main
from inflight_common.runtime.vitals import vitals
from inflight_common.secrets import remember
from orchestrator.scheduling.reporting.metrics_reader import MetricsReader
from orchestrator.scheduling.reporting.trackers.tracker import Point, Tracker

_POLL_S = 1.0


def _main() -> None:
    os.nice(5)  # training comes first
    name, folder = sys.argv[1], RunFolder(Path(sys.argv[2]))
    config = Config.model_validate(json.loads(sys.stdin.readline()))
    remember(folder.key(config))
    with folder.processes.hold("tracker", f"tracker-{name}"):
        try:
            _send(name, config, folder)
        except RunError:
            raise
        except Exception as error:  # clients raise many unrelated types
            raise RunError(f"{type(error).__name__}: {' '.join(str(error).split())}") from None


def _send(name: str, config: Config, folder: RunFolder) -> None:
    client = importlib.import_module(f"orchestrator.scheduling.reporting.trackers.{name}").Client
    print(flush=True)  # a sign of life
    tracker: Tracker = client(config, folder, folder.path / "trackers" / name)
    vitals.running()
    reader, last_round = MetricsReader(folder, tracker.last_step, tracker.last_evaluation), False
    while True:
        for steps, evaluations in reader.read():
            if folder.lineages.newest().name != folder.lineage:
                raise RunError("the run went back to an earlier step meanwhile.")
            points = [*(Point.of(row, False) for row in steps), *(Point.of(row, True) for row in evaluations)]
            if points:
                tracker.send(sorted(points, key=lambda point: point.step))
            print(flush=True)
        if last_round:
            return tracker.close()
        last_round = bool(select.select([sys.stdin], [], [], _POLL_S)[0])  # the input has closed


if __name__ == "__main__":
    run_main("tracker", _main)
