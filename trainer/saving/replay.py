"""What earlier starts of the trainer left: which steps it replays and with what settings, and what it publishes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import msgspec

from contracts.config import Config
from contracts.records import Group
from contracts.store import files, rewinding
from contracts.store.folder import RunFolder
from inflight_common.errors import CrashError, DamagedFileError, RunError
from trainer.world import World

# The other keys of [trainer] say how this machine computes a step, which a replay can't take from the past.
_LEARNING_KEYS = (
    *("lr", "schedule", "warmup_steps", "min_lr"),
    *("beta1", "beta2", "eps", "weight_decay", "max_grad_norm", "max_skipped_steps"),
)


class Replay:
    def __init__(self, config: Config, folder: RunFolder, world: World) -> None:
        self._config, self._folder, self._world = config, folder, world
        found = None
        if world.is_main:
            folder.record_config(config, "trainer")
            files.clear_staging(folder.weights.path)
            files.clear_staging(folder.checkpoints)
            starts = [start for start in folder.starts.all() if start.role == "trainer"]
            found = folder.trained_step(), folder.weights.newest_intact(), folder.lineages.newest().step, starts
        found = world.broadcast(found)
        assert found is not None
        self.trained, self._published, self._first_version, self._starts = found
        self._as_started = cache(self._as_started_with)

    def publishes(self, step: int) -> bool:
        """Versions that a rewind only passes through on its way are of no use to a server."""
        return step > self._published and step >= self._first_version

    def published(self, version: int) -> None:
        self._published = version

    def ends_data(self, step: int, ends_epochs: int | None) -> bool:
        """`ends_epochs` is of the step's seal. An orchestrator that has found more data since has begun the next."""
        max_epochs = self._config.orchestrator.max_epochs
        if ends_epochs is None or max_epochs is None or ends_epochs < max_epochs:
            return False
        return not self._world.broadcast(files.appeared(self._folder.batches.folder(step + 1)))

    def config_of(self, step: int) -> Config:
        """A replayed step gets the settings it was trained with, or it would end in other weights than were served."""
        earlier = [index for index, start in enumerate(self._starts) if start.first_step <= step]
        return self._as_started(earlier[-1]) if earlier and step <= self.trained else self._config

    @contextmanager
    def reading(self, step: int) -> Iterator[None]:
        """Around the use of a step's batch. If that is damaged, the run goes back to the step before."""
        batch = self._folder.batches.folder(step)
        if step <= self.trained and not files.appeared(batch):
            raise RunError(
                f"resuming has to replay {batch}, which is gone. Restore it, or a later checkpoint, from a copy. "
                "Or start a new run, with model.name set to the newest folder in weights/."
            )
        try:
            yield
        except DamagedFileError as error:
            rewinding.abandon(self._folder, step, error)
            raise CrashError(f"{error}. Started again, the run goes on from step {step - 1}.") from None

    def check_read(self, step: int, groups: Iterable[Group]) -> None:
        """An orchestrator that lost its journal withdraws the chunks of an unsealed step, and writes others."""
        encode = msgspec.msgpack.encode
        if sorted(map(encode, groups)) != sorted(map(encode, self._folder.batches.summaries(step))):
            raise CrashError(f"the batch of step {step} was made anew as it was read. Started again, the run goes on.")

    def check_published(self, version: int) -> None:
        """While nothing is being written: raises if the trainer's version is withdrawn, as damaged or by a rewind."""
        if not self._world.is_main:
            return
        rewinding.stop_if_rewound(self._folder)
        is_newest = version == self._published >= max(self._first_version, 1)
        if is_newest and not (path := self._folder.weights.folder(version)).exists():
            raise CrashError(f"{path} is gone. Started again, the trainer publishes it anew.")

    def _as_started_with(self, index: int) -> Config:
        then, now = self._starts[index].as_config(), self._config
        learning = {key: getattr(then.trainer, key) for key in _LEARNING_KEYS}
        # A preset may mean something else by now.
        resolved = self._starts[index].resolved["trainer"]["algorithm"]
        learning["algorithm"] = then.trainer.algorithm.model_copy(update=resolved)
        return now.model_copy(
            update={
                "max_steps": then.max_steps,  # where the schedule ends
                "sft": then.sft,
                "trainer": now.trainer.model_copy(update=learning),
                # The reduction "constant" divides by the limits of sampling.
                "orchestrator": then.orchestrator,
                "model": now.model.model_copy(update={"max_seq_len": then.model.max_seq_len}),
            }
        )
