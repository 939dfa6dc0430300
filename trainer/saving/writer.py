"""Writes in the background, from the live tensors: they don't change before the next update, which waits for it."""

import errno
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from contracts.config import Config
from contracts.errors import RunError
from contracts.store import files
from contracts.waiting import Wait
from trainer.world import World


class Writer:
    def __init__(self, config: Config, world: World) -> None:
        self.world = world.for_another_thread(config)
        self._config = config
        self._thread = ThreadPoolExecutor(1, "writer")
        self._pending: Future[None] | None = None

    def start(self, jobs: list[Callable[[], None]]) -> None:
        """Run `jobs` in order, once those started before have ended."""
        self.finish()
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        self._pending = self._thread.submit(self._run, jobs)

    def check(self) -> bool:
        """Whether all is written. Raises what went wrong."""
        if self._pending and self._pending.done():
            self._pending.result()
            self._pending = None
        return self._pending is None

    def finish(self) -> None:
        wait = Wait("weights or a checkpoint to be written", self._config.stall_timeout_s, "Check the disk.")
        wait.block_until(self.check, poll_s=0.002)

    @contextmanager
    def shared_folder(self, path: Path) -> Iterator[Path]:
        """A folder for all ranks to fill, which becomes `path` once all have."""
        with files.staged_folder(path) if self.world.leads else nullcontext(path) as own:
            staged = path.with_name(self.world.agree(own.name))
            Wait(f"{staged} to appear", 60, "All nodes must share output_dir.").block_until(
                lambda: files.appeared(staged)
            )
            yield staged
            self.world.gather(None)

    def _run(self, jobs: list[Callable[[], None]]) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)
        try:
            for job in jobs:
                job()
        except BaseException as error:  # safetensors and torch each wrap the system's error in their own
            if any(text in str(error) for text in ("No space left", "quota exceeded", "file write failed")) or (
                isinstance(error, OSError) and error.errno == errno.ENOSPC
            ):
                raise RunError(
                    f"the disk of {self._config.output_dir} is full. Free some room or lower the numbers in [keep], "
                    "then start again to resume."
                ) from error
            raise
