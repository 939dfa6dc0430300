"""`rl train` as a user starts it, with a clock."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil
import tomli_w

from contracts.records import Rollout
from contracts.store.folder import RunFolder
from inflight_common.host.network import free_port
from inflight_common.runtime.waiting import Wait
from testkit import ROOT
from testkit.servers import wait_until_gone


def environment(**variables: str) -> dict[str, str]:
    """For us and for peers: the model is cached, so the hub's latency is left out, and bytecode is cached too."""
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **variables}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return variables


class Training:
    def __init__(self, folder: Path, config: dict[str, Any], verb: str = "train") -> None:
        self.folder, self._output, path = RunFolder(folder / "run"), folder / "output", folder / "config.toml"
        path.write_text(tomli_w.dumps({**config, "output_dir": str(self.folder.path)}))
        command = [str(Path(sys.executable).with_name("rl")), verb, str(path), f"--inference.port={free_port()}"]
        self.started = time.time()
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(command, cwd=ROOT, env=environment(), stdout=output, stderr=output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Kills the run, since a stop would write a checkpoint."""
        if self._process.poll() is None:
            processes = self._signal_all(signal.SIGKILL)
            self._process.wait()
            wait_until_gone(processes)
        os.sync()  # so that the next measurement doesn't pay for these writes

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the run and its clock."""
        since = time.time()
        self._signal_all(signal.SIGSTOP)
        yield
        self._signal_all(signal.SIGCONT)
        self.started += time.time() - since

    def _signal_all(self, number: int) -> list[psutil.Process]:
        supervisor = psutil.Process(self._process.pid)
        processes = [supervisor, *supervisor.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    def finish(self) -> float:
        """Waits for its end. Returns the seconds since the command."""
        if self._process.wait(3600):
            sys.exit(f"the run failed:\n{self._output.read_text()}")
        return time.time() - self.started

    def seconds_until(self, reached: Callable[[], object]) -> float:
        """Since the command."""

        def done() -> object:
            if self._process.poll() is not None and not reached():
                sys.exit(f"rl train ended early:\n{self._output.read_text()}")
            return reached()

        Wait("the run to get that far", 900, f"See {self._output}.").block_until(done)
        return time.time() - self.started

    def rollouts(self, step: int) -> list[Rollout]:
        """Waits for the step's batch."""
        self.seconds_until(lambda: self.folder.batches.is_sealed(step))
        return [rollout for group in self.folder.batches.summaries(step) for rollout in group.rollouts]
