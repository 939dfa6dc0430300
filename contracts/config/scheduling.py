"""The keys that the scheduler reads. They stand directly in `[orchestrator]` and `[[orchestrator.env]]`."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from contracts.config.curriculum import FIXED, SHARE_LIMITS, CurriculumConfig
from contracts.config.section import Section
from contracts.config.weight import Weight, WeightSchedule, first_empty_step

MOST_STALENESS = 256


class PoolsConfig(Section):
    easy_reward: float | None = None
    """An example whose group's mean reward is at least this moves to the easy pool. That group still trains."""
    hard_reward: float | None = None
    """An example whose group's mean reward is at most this moves to the hard pool. That group still trains."""
    easy_share: float = Field(default=0.0, ge=0, le=1)
    """The share of the easy pool that each epoch readmits."""
    hard_share: float = Field(default=0.0, ge=0, le=1)
    """The share of the hard pool that each epoch readmits."""

    @model_validator(mode="after")
    def _pools_can_fill(self) -> Self:
        easy, hard = self.easy_reward, self.hard_reward
        if easy is None and hard is None:
            raise ValueError("no example could enter a pool. Set easy_reward or hard_reward, or remove the table.")
        for pool, reward, share in (("easy", easy, self.easy_share), ("hard", hard, self.hard_share)):
            if share and reward is None:
                raise ValueError(f"{pool}_share readmits from a pool that stays empty. Set {pool}_reward too.")
        if easy is not None and hard is not None and hard >= easy:
            raise ValueError(f"every example would leave the normal pool. Set hard_reward below easy_reward {easy:g}.")
        return self


class LaneConfig(Section):
    weight: Weight = 1
    """The environment's share of each batch's groups, relative to the others' weights. It may be 0, or a
    [schedule](scheduling.md#changing-the-mix-over-time) of `[step, weight]` pairs."""
    rollouts_per_example: PositiveInt | None = None
    """Overrides `orchestrator.rollouts_per_example`."""
    max_inflight_rollouts: PositiveInt | None = None
    """The most rollouts of this environment that run at once, those of evaluations included."""
    max_rollouts_per_s: PositiveFloat | None = None
    """The most rollouts of this environment that start in a second, retries and evaluations included."""
    dynamic_sampling: bool | None = None
    """Overrides `orchestrator.dynamic_sampling`."""
    pools: PoolsConfig | None = None
    """Excludes examples that have become too easy or are too hard."""
    share_floor: float | None = Field(default=None, gt=0, le=1)
    """Overrides `orchestrator.curriculum.share_floor`."""
    share_ceiling: float | None = Field(default=None, ge=1)
    """Overrides `orchestrator.curriculum.share_ceiling`."""

    @property
    def schedule(self) -> WeightSchedule:
        return WeightSchedule(self.weight)


class SchedulingConfig(Section):
    batch_size: int = Field(default=64, ge=1, le=2**20)
    """Rollouts in a step. Where environments' groups differ in size, it is met on average."""
    batch_tokens: PositiveInt | None = None
    """Tokens in a step, on average. `batch_size` then only sizes the steps planned before any group is measured."""
    rollouts_per_example: PositiveInt = 8
    """Rollouts in a group."""
    max_inflight_rollouts: PositiveInt | None = None
    """Rollouts that run at once, over all environments. By default, `batch_size`."""
    oversampling_factor: float | None = Field(default=None, gt=0, le=1e6)
    """Another way to give `max_inflight_rollouts`: as a multiple of `batch_size`."""
    max_staleness: int = Field(default=2, ge=0, le=MOST_STALENESS)
    """How far off-policy training may go: the most versions by which a trained token may lag behind the trainer. 0 is
    synchronous, on-policy training."""
    policy: str = Field(default="reserve", examples=["reserve", "in_order", "oversample"])
    """With "reserve" nothing is dropped; "in_order" also fixes each example's step; "oversample" evicts the stale."""
    surplus_ratio: float = Field(default=0.5, gt=0, le=16)
    """With the policy "oversample": groups admitted beyond an environment's places, as a share of those places."""
    min_chunk_groups: PositiveInt | None = None
    """An idle trainer gets a step's groups as soon as this many are ready. By default, it gets whole steps."""
    max_epochs: PositiveInt | None = None
    """Each environment stops after this many passes over its examples, and the run ends with the last of them."""
    max_retries: NonNegativeInt = 2
    """How often a failed rollout is run again before its group is replaced. Its example is drawn again later."""
    dynamic_sampling: bool = False
    """Replace a group that teaches nothing: its rewards are all equal, and no teacher or length penalty acts on it."""
    max_replacements: PositiveInt = 4
    """With dynamic sampling: after this many replacements in a row, a constant group takes the place."""
    curriculum: CurriculumConfig | None = None
    """With this table, the mix and the difficulty [adapt to what the model is learning](curriculum.md)."""

    @property
    def slots(self) -> int:
        """Rollouts that run at once."""
        return self.max_inflight_rollouts or round(self.batch_size * (self.oversampling_factor or 1))

    @property
    def adapts_mix(self) -> bool:
        return self.curriculum is not None and self.curriculum.mix != FIXED

    @property
    def adapts_difficulty(self) -> bool:
        return self.curriculum is not None and self.curriculum.difficulty != FIXED

    def share_limits(self, lane: LaneConfig) -> tuple[float, float]:
        curriculum = self.curriculum or CurriculumConfig()
        return lane.share_floor or curriculum.share_floor, lane.share_ceiling or curriculum.share_ceiling

    def group_size(self, lane: LaneConfig) -> int:
        return lane.rollouts_per_example or self.rollouts_per_example

    def filters(self, lane: LaneConfig) -> bool:
        """Whether the lane's constant groups are replaced."""
        return self.dynamic_sampling if lane.dynamic_sampling is None else lane.dynamic_sampling

    def check_lanes(self, lanes: dict[str, LaneConfig]) -> None:
        """Raise ValueError if the training environments, by name, don't go with these keys."""
        for name, lane in lanes.items():
            size = self.group_size(lane)
            if size > self.batch_size and self.batch_tokens is None:
                raise ValueError(
                    f'a group of "{name}", {size} rollouts, never fits a batch of {self.batch_size}. Set batch_size '
                    f"to at least {size}, or its rollouts_per_example to at most {self.batch_size}."
                )
            if size == 1 and self.filters(lane):
                raise ValueError(
                    f'dynamic_sampling would replace every group of "{name}", since one reward is always constant. '
                    "Set rollouts_per_example to at least 2."
                )
            if (lane.max_inflight_rollouts or 0) > self.slots:
                raise ValueError(
                    f'"{name}" can\'t reach its max_inflight_rollouts of {lane.max_inflight_rollouts}, since the '
                    f"run has {self.slots} slots. Lower it, or raise orchestrator.max_inflight_rollouts."
                )
            for key in sorted(SHARE_LIMITS):
                if getattr(lane, key) and not self.adapts_mix:
                    raise ValueError(
                        f'the {key} of "{name}" limits an adaptive mix. '
                        "Turn that on in [orchestrator.curriculum], or remove the key."
                    )
        if not lanes:
            return
        if step := first_empty_step([lane.schedule for lane in lanes.values()]):
            raise ValueError(f"every environment has a weight of 0 at step {step}. Give one of them more there.")
        if self._changed("max_replacements") and not any(map(self.filters, lanes.values())):
            raise ValueError("max_replacements acts only with dynamic_sampling = true. Set that, or remove it.")
        most_groups = -(-self.batch_size // min(map(self.group_size, lanes.values())))
        if self.batch_tokens is None and (self.min_chunk_groups or 0) > most_groups:
            raise ValueError(
                f"min_chunk_groups {self.min_chunk_groups} is more than the {most_groups} groups of a step. "
                f"Set it to at most {most_groups}, or remove it."
            )

    def _changed(self, key: str) -> bool:
        return bool(getattr(self, key) != SchedulingConfig.model_fields[key].default)

    @model_validator(mode="after")
    def _groups_divide_the_batch(self) -> Self:
        size = self.rollouts_per_example
        if self.batch_size % size and self.batch_tokens is None:
            below = self.batch_size // size * size
            fitting = f"{below} or {below + size}" if below else str(size)
            raise ValueError(
                f"batch_size {self.batch_size} is not a multiple of rollouts_per_example {size}. "
                f"Set batch_size to {fitting}."
            )
        return self

    @model_validator(mode="after")
    def _slots_are_given_once(self) -> Self:
        factor, given = self.oversampling_factor, self.max_inflight_rollouts
        if factor is None:
            return self
        if self.batch_tokens is not None:
            raise ValueError(
                "oversampling_factor multiplies a number of rollouts, which batch_tokens leaves open. "
                "Set max_inflight_rollouts instead."
            )
        slots = round(self.batch_size * factor)
        if slots == 0:
            raise ValueError(
                f"oversampling_factor {factor:g} leaves no slot, so no rollout could ever start. "
                f"Set it to at least {1 / self.batch_size:.3g}."
            )
        if given not in (None, slots):
            raise ValueError(
                f"oversampling_factor {factor:g} gives {slots} slots, but max_inflight_rollouts is {given}. "
                f"Remove one of them, or set max_inflight_rollouts to {slots}."
            )
        return self

    @model_validator(mode="after")
    def _surplus_has_its_policy(self) -> Self:
        if self._changed("surplus_ratio") and self.policy != "oversample":
            raise ValueError('surplus_ratio acts only with policy = "oversample". Set that, or remove it.')
        return self
