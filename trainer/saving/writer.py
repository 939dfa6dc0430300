"""Writes in the background, from the live tensors: they don't change before the next update, which waits for it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch

from contracts.config import Config
from contracts.store import checksums, files
from contracts.store.saving import unfinished_bytes
from inflight_common.runtime.waiting import Wait
from trainer.world import World


class BackgroundWriter:
    def __init__(self, config: Config, world: World) -> None:
        self.world = world.for_another_thread(config)
        self._config = config
        self._thread = ThreadPoolExecutor(1, "writer", self._enter_device)
        self._pending: Future[None] | None = None
        self._settled: dict[str, checksums.Checksum] = {}

    def start(self, job: Callable[[], None]) -> None:
        """Run `job` once those started before have ended. Returns at once."""
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        self._pending = self._thread.submit(self._run, job, self._pending)

    def check(self) -> bool:
        """Whether all is written. Raises what went wrong."""
        if self._pending and self._pending.done():
            self._pending.result()
            self._pending = None
        return self._pending is None

    def finish(self) -> None:
        progress = partial(unfinished_bytes, self._config.output_dir)
        wait = Wait("weights or a checkpoint to be written", self._config.stall_timeout_s, "Check the disk.", progress)
        wait.block_until(self.check, poll_s=0.002)

    @contextmanager
    def shared_folder(self, path: Path) -> Iterator[Path]:
        """A folder for all ranks to fill, which becomes `path` once all have."""
        with files.staged_folder(path) if self.world.is_main else nullcontext(path) as own:
            staged = path.with_name(self.world.broadcast(own.name))
            Wait(f"{staged} to appear", 60, "All nodes must share output_dir.").block_until(
                lambda: files.appeared(staged)
            )
            self._settled = {}
            yield staged
            settled = self.world.all_gather(self._settled)
            if self.world.is_main:
                checksums.record(staged, {name: each for part in settled for name, each in part.items()})

    def settle(self, path: Path) -> None:
        """Sync a large file that this rank has written into a `shared_folder`. It is hashed while the disk is busy."""
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private
        self._settled[path.name] = checksums.settle(path)

    def _enter_device(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)
            torch.cuda.set_stream(torch.cuda.Stream())  # on the default stream, its copies would hold up training

    def _run(self, job: Callable[[], None], earlier: Future[None] | None) -> None:
        if earlier:
            earlier.result()  # nothing is written after a failure
        job()
