"""Run with the arguments NAME RUN, it prints signs of life, and sends until its input closes.

The config comes as the first line of that input.
"""

import json
import os
import select
import sys
from pathlib import Path

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.runtime.process import run_main
from inflight_common.secrets import remember
from orchestrator.scheduling.reporting.trackers.sending import send_metrics

_POLL_S = 1.0


def _send() -> None:
    os.nice(5)  # training comes first
    name, folder = sys.argv[1], RunFolder(Path(sys.argv[2]))
    config = Config.model_validate(json.loads(sys.stdin.readline()))
    remember(folder.key(config))
    with folder.processes.hold("tracker", f"tracker-{name}"):
        send_metrics(name, config, folder, _input_is_open, lambda: print(flush=True))


def _input_is_open() -> bool:
    return not select.select([sys.stdin], [], [], _POLL_S)[0]


if __name__ == "__main__":
    run_main("tracker", _send)
