"""All that a simulation needs, whether a workload file describes it or a run measured it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveInt

from contracts.config.scheduling import LaneConfig, SchedulingConfig
from contracts.config.section import Section
from contracts.config.weight import shares_at

MOST_ROLLOUTS = 10_000_000
LONGEST_S = 1e9


class SimulatedEvals(Section):
    interval: PositiveInt
    """Steps between evaluations. There is one before step 1 too."""
    num_examples: int = Field(ge=1, le=100_000)
    """Of each environment."""
    rollouts_per_example: int = Field(default=1, ge=1, le=1024)
    rollout_s: float | None = Field(default=None, gt=0, le=LONGEST_S)
    """What each rollout takes. By default, as long as in training."""
    hold_version: bool = True
    """No newer weights are loaded until the evaluation ends."""


@dataclass(frozen=True, slots=True)
class GroupCost:
    """What one example's group costs, where nothing else competes."""

    generation_s: list[float]  # for each rollout, on the servers
    other_s: list[float]  # for each rollout, in tools and the like
    score_s: float
    train_s: float
    tokens: int = 0


@dataclass(frozen=True)
class SimulatedEnv:
    name: str
    config: LaneConfig
    costs: list[GroupCost]


@dataclass(frozen=True)
class Cores:
    """The CPU that trainer and server share, where there is no GPU."""

    count: int
    trainer_threads: int
    server_threads: int

    def speed(self, training: bool, generating: bool, copying: int) -> float:
        """Of all who work, when threads outnumber cores. Writing weights takes a thread, and so does loading them."""
        threads = self.trainer_threads * training + self.server_threads * generating + copying
        return self.count / max(threads, self.count)


@dataclass(frozen=True)
class Scenario:
    name: str
    config: SchedulingConfig
    envs: list[SimulatedEnv]
    steps: int
    seed: int = 0
    export_s: float = 0  # the trainer's time after a step, to hand its weights to a writer
    write_s: float = 0  # that writer's time to publish them, while the trainer goes on
    reload_s: float = 0
    saturates_at: float | None = None  # see `rollout_speed`
    cores: Cores | None = None
    evaluations: SimulatedEvals | None = None

    def with_keys(self, **keys: Any) -> Self:
        """The same work under other scheduling keys."""
        default_ratio = {"surplus_ratio": SchedulingConfig().surplus_ratio}
        keys = default_ratio | keys if keys.get("policy", "oversample") != "oversample" else keys
        values = {key: getattr(self.config, key) for key in SchedulingConfig.model_fields}
        values |= {"max_inflight_rollouts": self.config.slots, "oversampling_factor": None}
        config = SchedulingConfig.model_validate(values | keys)
        return replace(self, config=config, envs=[_within(env, config.slots) for env in self.envs])


def rollout_speed(generating: float, saturates_at: float | None) -> float:
    """Of each of the rollouts that are generating, where one alone has speed 1.

    A decoding step takes a fixed time plus some for each sequence. So the servers' throughput rises with their load,
    ever more slowly, towards that of `saturates_at` lone rollouts.
    """
    return 1 / (1 + max(generating - 1, 0) / (saturates_at or math.inf))


def mean_shares(lanes: Sequence[LaneConfig], steps: int) -> list[float]:
    schedules = [lane.schedule for lane in lanes]
    by_step = (shares_at(schedules, step) for step in range(1, steps + 1))
    return [total / steps for total in reduce(np.add, by_step, np.zeros(len(lanes))).tolist()]


def check_length(steps: int, batch_size: int) -> None:
    if steps * batch_size > MOST_ROLLOUTS:
        raise ValueError(
            f"{steps} steps of {batch_size} rollouts would take too long to simulate. "
            f"Set steps to at most {MOST_ROLLOUTS // batch_size}."
        )


def _within(env: SimulatedEnv, slots: int) -> SimulatedEnv:
    if (env.config.max_inflight_rollouts or 0) <= slots:
        return env
    return replace(env, config=env.config.model_copy(update={"max_inflight_rollouts": None}))
