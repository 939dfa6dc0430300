"""The training loop: read a step's chunks, learn, record, publish, checkpoint."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from loguru import logger

from contracts.config import Config
from contracts.errors import RunError
from contracts.records import EncodedGroup
from contracts.store import files
from contracts.store.batches import Batches
from contracts.store.folder import RunFolder
from contracts.waiting import Wait
from trainer.learner import Learner
from trainer.model import resources
from trainer.model.load import load_tokenizer, sample_ids
from trainer.optimizer import learning_rate
from trainer.saving.checkpoints import Checkpoints
from trainer.saving.publish import Publisher
from trainer.saving.writer import Writer
from trainer.tally import Tally
from trainer.watch import Watch
from trainer.world import World


def train(config: Config, folder: RunFolder, world: World, progress_level: str = "DEBUG") -> None:
    _Loop(config, folder, world, progress_level).run()


class _Feed:
    """A step's chunks, as they appear. Nothing committed ever changes, so all ranks see the same without a word."""

    def __init__(self, batches: Batches, step: int, timeout_s: float, meanwhile: Callable[[], object]) -> None:
        self._batches, self._step, self._timeout_s, self._meanwhile = batches, step, timeout_s, meanwhile
        self.waited_s = 0.0

    def __iter__(self) -> Iterator[list[EncodedGroup]]:
        index = 0
        while self._has_chunk(index):
            yield list(self._batches.read_chunk(self._step, index))
            index += 1

    def _has_chunk(self, index: int) -> bool:
        batches, step, started = self._batches, self._step, time.monotonic()

        def known() -> bool:
            self._meanwhile()
            sealed = batches.is_sealed(step) and index >= batches.read_seal(step).chunks
            return sealed or batches.has_chunk(step, index)

        advice = "Is the orchestrator running? If a step can take this long, raise stall_timeout_s."
        Wait(f"the orchestrator to write {batches.folder(step)}", self._timeout_s, advice).block_until(known, 0.01)
        self.waited_s += time.monotonic() - started
        return batches.has_chunk(step, index)


class _Loop:
    def __init__(self, config: Config, folder: RunFolder, world: World, progress_level: str) -> None:
        self._config, self._folder, self._world, self._level = config, folder, world, progress_level
        if world.leads:
            files.clear_staging(folder.weights.path)
            files.clear_staging(folder.checkpoints)
        tokenizer = load_tokenizer(config)
        text = sample_ids(tokenizer)
        self._learner = Learner(config, world, text)
        self._writer = Writer(config, world)
        self._learner.optimizer.before_update = self._writer.finish
        self._publisher = Publisher(self._learner.policy, tokenizer, text, config, folder, self._writer)
        self._checkpoints = Checkpoints(self._learner.optimizer, config, folder, self._writer)
        self._watch = Watch(config)
        self._published = world.agree(folder.weights.newest())
        self._peak_flops = sum(world.gather(resources.peak_flops(world.device, world.dtype(config.trainer.dtype))))

    def run(self) -> None:
        step, ends_epochs = self._checkpoints.restore()
        if step or self._published:
            logger.info("resuming after step {}, with {} steps to replay", step, max(self._published - step, 0))
        logger.log(
            self._level, "ready on {} x {}, for {}", self._world.size, self._world.device.type, self._folder.path
        )
        while not self._is_last(step, ends_epochs):
            step += 1
            self._learn(step)
            ends_epochs = self._folder.batches.read_seal(step).ends_epochs
            # Weights go first: a checkpoint must never be ahead of them, or its version would not be published.
            jobs = [self._publisher.prepare(step)] if step > self._published else []
            if self._is_last(step, ends_epochs) or step % self._config.checkpoint.interval == 0:
                jobs.append(self._checkpoints.prepare(step, ends_epochs))
            self._writer.start(jobs)
        self._writer.finish()
        logger.log(self._level, "finished at step {}", step)

    def _is_last(self, step: int, ends_epochs: int | None) -> bool:
        out_of_data = ends_epochs is not None and ends_epochs == self._config.orchestrator.max_epochs
        return out_of_data or (self._config.max_steps is not None and step >= self._config.max_steps)

    def _learn(self, step: int) -> None:
        batches, started = self._folder.batches, time.monotonic()
        if step <= self._published and not batches.is_sealed(step):
            raise RunError(f"resuming has to replay {batches.folder(step)}, which is gone. Restore it from a copy.")
        feed = _Feed(batches, step, self._config.stall_timeout_s, self._writer.check)
        tally = self._learner.learn(step, feed)
        tally.join(self._world)
        if step <= self._published:
            return
        if self._holds_the_served_version(tally):
            self._watch.check(step, tally.evidence("fresh"), tally.evidence("stale"))
        row = self._metrics(tally, time.monotonic() - started - feed.waited_s, feed.waited_s)
        if self._world.leads:
            self._folder.metrics.append("trainer", step, row)
        line = "step {step}: loss {loss:.4f}, gradient norm {grad_norm:.3g}, {train_tokens} tokens in {train_s:.2f} s"
        logger.log(self._level, line, step=step, **row)

    def _holds_the_served_version(self, tally: Tally) -> bool:
        """A replay under other settings gives other weights. So only the base and what we published can be compared."""
        own = all(group.lineage == self._folder.lineage for group in tally.groups)
        return tally.step == 1 or (own and tally.step - 1 > self._published)

    def _metrics(self, tally: Tally, busy_s: float, waited_s: float) -> dict[str, Any]:
        on_cpu = self._world.device.type == "cpu"
        return {
            **tally.row(),
            "lr": learning_rate(self._config, tally.step),
            "skipped_steps": self._learner.optimizer.skipped,
            "train_tokens_per_s": tally.sums["tokens"] / busy_s,
            "mfu": tally.sums["flops"] / busy_s / self._peak_flops,
            "peak_memory_bytes": max(self._world.gather(resources.peak_memory_bytes(self._world.device))),
            "train_s": busy_s,
            "wait_for_batch_s": waited_s,
            "publish_s": self._publisher.seconds,
            "time": time.time(),
            # From these two, the planner tells whether the server competed for the cores.
            "cpu_threads": torch.get_num_threads() * self._config.trainer.ranks if on_cpu else None,
            "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        }
