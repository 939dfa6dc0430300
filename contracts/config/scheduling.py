"""The keys that the scheduler reads. They stand directly in `[orchestrator]` and `[[orchestrator.env]]`."""

from typing import Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from contracts.config.section import Section


class LaneConfig(Section):
    weight: PositiveFloat = 1
    """The environment's share of each batch's groups, relative to the others' weights."""
    rollouts_per_example: PositiveInt | None = None
    """Overrides `orchestrator.rollouts_per_example`."""


class SchedulingConfig(Section):
    batch_size: PositiveInt = 64
    """Rollouts in a step."""
    rollouts_per_example: PositiveInt = 8
    """Rollouts in a group."""
    max_inflight_rollouts: PositiveInt | None = None
    """Rollouts that run at once, over all environments. By default, `batch_size`."""
    max_staleness: NonNegativeInt = 2
    """How many versions a trained token may lag behind the trainer. 0 is synchronous training."""
    max_epochs: PositiveInt | None = None
    """End the run after this many passes over the examples."""
    max_retries: NonNegativeInt = 2
    """How often a failed rollout is run again before its group is replaced."""

    @model_validator(mode="after")
    def _groups_divide_the_batch(self) -> Self:
        size = self.rollouts_per_example
        if self.batch_size % size:
            below = self.batch_size // size * size
            fitting = f"{below} or {below + size}" if below else str(size)
            raise ValueError(
                f"batch_size {self.batch_size} is not a multiple of rollouts_per_example {size}. "
                f"Set batch_size to {fitting}."
            )
        return self
