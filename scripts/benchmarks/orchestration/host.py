"""The real orchestrator, measured: `host.py CONFIG` makes a run for each line of overrides, and prints what it cost.

Each run resumes the one before, with a new scheduler, log and fleet. Only the workers stay, since importing verifiers
in 32 of them takes far longer than a run.
"""

import gc
import json
import sys
import time
from pathlib import Path

import anyio
import psutil

from contracts.config import load_config
from contracts.store.folder import RunFolder
from inflight_common.runtime.process import run_main
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.scheduling.run import Orchestrator, pool_for

_LAG_INTERVAL_S = 0.02
_MEMORY_INTERVAL_S = 1.0


class Gauges:
    def __init__(self) -> None:
        self._processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self.lags_s: list[float] = []
        self.own_lags_s: list[float] = []
        self.peak_bytes = 0

    def cpu_s(self) -> tuple[float, float]:
        """Of the orchestrator, and of the workers."""
        own, *workers = (sum(process.cpu_times()[:2]) for process in self._processes)
        return own, sum(workers)

    def memory_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._processes)

    async def watch_loop(self) -> None:
        while True:
            due, cpu_s = time.monotonic() + _LAG_INTERVAL_S, time.process_time()
            await anyio.sleep(_LAG_INTERVAL_S)
            self.lags_s.append(max(0.0, time.monotonic() - due))
            self.own_lags_s.append(min(self.lags_s[-1], time.process_time() - cpu_s))

    async def watch_memory(self) -> None:
        while True:
            await anyio.sleep(_MEMORY_INTERVAL_S)
            self.peak_bytes = max(self.peak_bytes, self.memory_bytes())


async def host(path: Path) -> None:
    config = load_config(path)
    folder = RunFolder.claim(config)
    pool = pool_for(config, folder)
    async with pool.running():
        gc.freeze()  # as `orchestrate` does
        idle_bytes = Gauges().memory_bytes()
        while line := await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            gauged, overrides = json.loads(line)
            run, gauges = await Orchestrator.restored(load_config(path, overrides), folder, pool), Gauges()
            before = gauges.cpu_s()
            async with anyio.create_task_group() as tasks:
                for watch in (gauges.watch_loop, gauges.watch_memory) if gauged else ():  # they cost CPU time too
                    tasks.start_soon(watch)
                await run.run()
                tasks.cancel_scope.cancel()
            own_s, workers_s = (now - then for now, then in zip(gauges.cpu_s(), before, strict=True))
            costs = {"orchestrator_cpu_s": own_s, "workers_cpu_s": workers_s, "lags_s": gauges.lags_s}
            costs |= {"own_lags_s": gauges.own_lags_s, "grown_bytes": gauges.peak_bytes - idle_bytes}
            print(json.dumps(costs), file=results, flush=True)


if __name__ == "__main__":
    results, sys.stdout = sys.stdout, sys.stderr  # the run prints its progress
    run_main("orchestrator", lambda: run_interruptibly(lambda: host(Path(sys.argv[1]))))
