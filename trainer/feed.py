"""What the ranks wait for together: a step's chunks, or the word to stop."""

import time
from collections.abc import Callable, Iterator

from contracts.records import EncodedGroup
from contracts.store.batches import Batches
from inflight_common.runtime.doing import doing
from inflight_common.runtime.stopping import stop
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from trainer.world import World


class StopRequestedError(Exception):
    """Raised on all ranks at the same point, while weights and optimizer are those of the step before."""


def all_ready(world: World, ready: bool = True) -> bool:
    """Whether all ranks are ready. A signal reaches each at another moment, or only one of them, so they confer."""
    stopping, readiness = zip(*world.all_gather((stop.requested, ready)), strict=True)
    if any(stopping):
        raise StopRequestedError
    return all(readiness)


class Feed:
    """A step's chunks, as they appear."""

    def __init__(
        self, batches: Batches, step: int, timeout_s: float, world: World, meanwhile: Callable[[], object]
    ) -> None:
        self._batches, self._step, self._timeout_s, self._meanwhile = batches, step, timeout_s, meanwhile
        self._world = world
        vitals.step = step
        self.waited_s = 0.0

    def chunks(self, verb: str) -> Iterator[list[EncodedGroup]]:
        index, activity = 0, f"{verb} step {self._step}"
        while self._has_chunk(index):
            doing(activity)
            yield list(self._batches.read_chunk(self._step, index))
            index += 1
        doing(activity)

    def _has_chunk(self, index: int) -> bool:
        batches, step, started = self._batches, self._step, time.monotonic()

        def known() -> bool:
            self._meanwhile()
            return all_ready(self._world, batches.is_sealed(step) or batches.has_chunk(step, index))

        doing(f"waiting for the batch of step {step}")
        advice = "Is the orchestrator running? If a step can take this long, raise stall_timeout_s."
        Wait(f"the orchestrator to write {batches.folder(step)}", self._timeout_s, advice).block_until(known, 0.01)
        self.waited_s += time.monotonic() - started
        return not batches.is_sealed(step) or index < batches.read_seal(step).chunks
