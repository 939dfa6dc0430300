"""The training loop: read a step's chunks, learn, record, publish, checkpoint."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.runtime.doing import doing
from inflight_common.runtime.process import supervision
from trainer.demonstrations.batches import Demonstrations
from trainer.feed import Feed, StopRequestedError, all_ready
from trainer.learner import Learner
from trainer.metrics import TrainingMetrics
from trainer.model import resources
from trainer.model.load import load_tokenizer, sample_ids
from trainer.optimizer import learning_rate
from trainer.saving.checkpoints import Checkpoints
from trainer.saving.publish import Publisher
from trainer.saving.replay import Replay
from trainer.saving.writer import BackgroundWriter
from trainer.sync_check import WeightSyncCheck
from trainer.world import World


def train(config: Config, folder: RunFolder, world: World, on_ready: Callable[[], None] = lambda: None) -> bool:
    """Returns whether the run is finished. If it was asked to stop, it has checkpointed its last whole step."""
    return _Loop(config, folder, world).run(on_ready)


class _Loop:
    def __init__(self, config: Config, folder: RunFolder, world: World) -> None:
        self._config, self._folder, self._world = config, folder, world
        self._level = "DEBUG" if supervision()[0] else "INFO"  # a supervisor shows the progress itself
        doing("loading the tokenizer")
        self._replay = Replay(config, folder, world)
        tokenizer = load_tokenizer(config)
        text = sample_ids(tokenizer)
        self._demonstrations = Demonstrations(config, folder, world, tokenizer, self._replay.trained)
        doing("loading the model")
        with resources.half_the_threads(config, world.device):
            self._learner = Learner(config, world, text)
        resources.warn_of_emulation(config, world)
        self._writer = BackgroundWriter(config, world)
        self._learner.optimizer.before_update = self._writer.finish
        self._learner.between_passes = lambda: all_ready(world)  # raises if a stop is requested
        self._publisher = Publisher(self._learner.policy, tokenizer, text, config, folder, self._writer)
        self._checkpoints = Checkpoints(self._learner.optimizer, config, folder, self._writer)
        self._sync_check = WeightSyncCheck(config)
        self._peak_flops = sum(world.all_gather(resources.peak_flops(world.device, world.dtype(config.trainer.dtype))))

    def run(self, on_ready: Callable[[], None]) -> bool:
        doing("loading its checkpoint")
        step, ends_epochs = self._checkpoints.restore()
        if step or self._replay.trained:
            logger.info("resuming after step {}, with {} steps to replay", step, max(self._replay.trained - step, 0))
        self._publish(step)  # if its weights were pruned before a rewind, or damaged
        gc.freeze()  # what is loaded by now lives for good
        on_ready()
        logger.log(
            self._level, "ready on {} x {}, for {}", self._world.size, self._world.device.type, self._folder.path
        )
        while not self._is_last(step, ends_epochs):
            try:
                with self._replay.reading(step + 1):
                    self._learn(step + 1)
                    ends_epochs = self._folder.batches.read_seal(step + 1).ends_epochs
            except StopRequestedError:
                self._checkpoint_for_stop(step, ends_epochs)
                return False
            step += 1
            # Weights go first: a checkpoint must never be ahead of them, or its version would not be published.
            config = self._config
            ends_phase = self._is_last(step, ends_epochs) or step == config.sft_steps
            saves = ends_phase or not step % config.checkpoint.interval
            if saves or step > config.sft_steps or config.keep.weights == "all":  # no server waits for the others
                self._publish(step, whole=ends_phase or step < config.sft_steps)  # any may become the last
            if saves:
                self._checkpoints.save(step, ends_epochs)
        doing("saving")
        self._writer.finish()
        logger.log(self._level, "finished at step {}", step)
        return True

    def _publish(self, step: int, whole: bool = False) -> None:
        if self._replay.publishes(step):
            self._publisher.publish(step, whole=whole)
            self._replay.published(step)

    def _checkpoint_for_stop(self, step: int, ends_epochs: int | None) -> None:
        if step:
            doing("saving")
            self._publish(step, whole=True)
            self._checkpoints.save(step, ends_epochs)
            self._writer.finish()
            logger.info("stopped, with a checkpoint of step {}", step)

    def _is_last(self, step: int, ends_epochs: int | None) -> bool:
        max_steps = self._config.max_steps
        return (max_steps is not None and step >= max_steps) or self._replay.ends_data(step, ends_epochs)

    def _learn(self, step: int) -> None:
        replay, started = self._replay, time.monotonic()

        def meanwhile() -> None:
            if self._writer.check():
                replay.check_published(step - 1)

        self._learner.configure(replay.config_of(step))
        supervised, figures = step <= self._config.sft_steps, {}
        if supervised and step > replay.trained:
            figures = self._demonstrations.write_batch(step)
            figures |= self._held_out_loss("held_out_loss_before", step == self._folder.origin + 1)
        feed = Feed(self._folder.batches, step, self._config.stall_timeout_s, self._world, meanwhile)
        learn = self._learner.imitate if supervised else self._learner.learn
        metrics = learn(step, feed.chunks("replaying" if step <= replay.trained else "training"))
        replay.check_read(step, metrics.groups)
        metrics.join(self._world)
        if step <= replay.trained:
            return
        if not supervised and self._holds_the_served_version(metrics):
            self._sync_check.check(step, metrics.gap("fresh"), metrics.gap("stale"))
        row = self._row(metrics, time.monotonic() - started - feed.waited_s, feed.waited_s)
        if supervised:
            row |= figures | self._held_out_loss("held_out_loss", self._demonstrations.is_evaluated(step))
            row["step_s"] = time.monotonic() - started
        if self._world.is_main:
            self._folder.metrics.append("trainer", step, row)
        line = "step {step}: loss {loss:.4f}, gradient norm {grad_norm:.3g}, {train_tokens} tokens in {train_s:.2f} s"
        logger.log(self._level, line, step=step, **row)

    def _held_out_loss(self, key: str, is_due: bool) -> dict[str, float]:
        if not (is_due and self._demonstrations.held_out):
            return {}
        doing("computing the held-out loss")
        return {key: self._learner.held_out_loss(self._demonstrations.held_out)}

    def _holds_the_served_version(self, metrics: TrainingMetrics) -> bool:
        """A replay under other settings gives other weights. So only the base and what we published can be compared."""
        own = all(group.lineage == self._folder.lineage for group in metrics.groups)
        return metrics.step == 1 or (own and metrics.step - 1 > self._replay.trained)

    def _row(self, metrics: TrainingMetrics, busy_s: float, waited_s: float) -> dict[str, Any]:
        on_cpu = self._world.device.type == "cpu"
        return {
            "phase": "sft" if metrics.step <= self._config.sft_steps else "rl",
            **metrics.row(),
            "lr": learning_rate(self._config, metrics.step),
            "skipped_steps": self._learner.optimizer.skipped,
            "train_tokens_per_s": metrics.sums["tokens"] / busy_s,
            "mfu": metrics.sums["flops"] / busy_s / self._peak_flops,
            "peak_memory_bytes": max(self._world.all_gather(resources.peak_memory_bytes(self._world.device))),
            "train_s": busy_s,
            "wait_for_batch_s": waited_s,
            "publish_s": self._publisher.seconds,
            "time": time.time(),
            # From these two, the planner tells whether the server competed for the cores.
            "cpu_threads": torch.get_num_threads() * self._config.trainer.ranks if on_cpu else None,
            "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        }
