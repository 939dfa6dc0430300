"""Workload files: a table for each workload, with log-normal rollout durations."""

import math
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

from contracts.config.curriculum import SHARE_LIMITS
from contracts.config.reading.layers import Layer, file_layer
from contracts.config.reading.validation import validate
from contracts.config.scheduling import LaneConfig, SchedulingConfig
from contracts.config.schema import Key, holds
from inflight_common.errors import ConfigError
from inflight_rl.plan.scenario import (
    LONGEST_S,
    GroupCost,
    Scenario,
    SimulatedEnv,
    SimulatedEvals,
    check_length,
    mean_shares,
)

# These turn on rewards, tokens, failures or a data set, which a workload doesn't have.
_NOT_MODELLED = {
    "batch_tokens",
    "dynamic_sampling",
    "max_replacements",
    "max_retries",
    "max_epochs",
    "pools",
    "curriculum",
    *SHARE_LIMITS,
}


class WorkloadEnv(LaneConfig):
    name: str | None = None
    median_s: float = Field(ge=1e-6, le=LONGEST_S)
    sigma_example: float = Field(default=0, ge=0, le=10)
    sigma_rollout: float = Field(default=0, ge=0, le=10)
    cap_s: float = Field(default=LONGEST_S, ge=1e-6)
    generation_share: float = Field(default=1, ge=0, le=1)
    score_s: float = Field(default=0, ge=0, le=LONGEST_S)


class Workload(SchedulingConfig):
    steps: PositiveInt
    train_step_s: float = Field(ge=0, le=LONGEST_S)
    reload_s: float = Field(default=0, ge=0, le=LONGEST_S)
    saturates_at: float | None = Field(default=None, ge=1)
    eval: SimulatedEvals | None = None
    env: list[WorkloadEnv] = Field(min_length=1)

    @property
    def named_envs(self) -> dict[str, WorkloadEnv]:
        return {env.name or f"env {number}": env for number, env in enumerate(self.env, 1)}

    @model_validator(mode="after")
    def _can_be_simulated(self) -> Self:
        if given := sorted(_NOT_MODELLED & self.model_fields_set.union(*(env.model_fields_set for env in self.env))):
            raise ValueError(f"{given[0]} has no effect on a workload, which has only durations. Remove it.")
        if len(self.named_envs) < len(self.env):
            raise ValueError("two environments have the same name. Give each its own.")
        check_length(self.steps, self.batch_size)
        self.check_lanes(dict(self.named_envs))
        return self

    def scenario(self, name: str, seed: int) -> Scenario:
        random = np.random.default_rng(seed)
        shares = dict(zip(self.named_envs, mean_shares(self.env, self.steps), strict=True))
        mean_size = sum(shares[label] * self.group_size(env) for label, env in self.named_envs.items())
        envs = []
        for label, env in self.named_envs.items():
            size = self.group_size(env)
            groups = max(math.ceil(round(self.steps * self.batch_size * shares[label] / mean_size, 6)), 1)
            exponents = env.sigma_example * _normal(groups, random)[:, None]
            exponents = exponents + env.sigma_rollout * _normal(groups * size, random).reshape(groups, size)
            durations_s = np.minimum(env.cap_s, env.median_s * np.exp(exponents))
            generation_s = durations_s * env.generation_share
            train_s = self.train_step_s * size / self.batch_size
            rows = zip(generation_s.tolist(), (durations_s - generation_s).tolist(), strict=True)
            envs.append(SimulatedEnv(label, env, [GroupCost(*row, env.score_s, train_s) for row in rows]))
        return Scenario(
            name,
            self,
            envs,
            self.steps,
            seed,
            reload_s=self.reload_s,
            saturates_at=self.saturates_at,
            evaluations=self.eval,
        )


def read_workloads(path: Path) -> dict[str, Workload]:
    layer = file_layer(path)
    tables = layer.value
    if "output_dir" in tables:
        raise ConfigError(
            f"{path} is a run's config, which gives no durations. Train a few steps, then plan from its output_dir."
        )
    if not tables:
        raise ConfigError(f"{path} holds no workload. Each is a table, as in configs/workloads.toml.")
    if loose := [key for key, value in tables.items() if not isinstance(value, dict)]:
        raise ConfigError(f"{path}: {loose[0]} stands outside any workload. Put a line such as [my-run] above it.")
    return {name: validate(Workload, table, partial(_place, layer, name)) for name, table in tables.items()}


def _place(layer: Layer, name: str, key: Key) -> str:
    """A key that is missing is shown at the table around it."""
    while not holds(layer.value[name], key):
        key = key[:-1]
    return layer.place((name, *key))


def _normal(count: int, random: np.random.Generator) -> NDArray[np.float64]:
    """Normal draws, one from each of `count` equally likely strata, in random order.

    Independent draws would make the total work, and with it every figure, vary from seed to seed.
    """
    quantiles = ((random.permutation(count) + random.random(count)) / count).clip(1e-12, 1 - 1e-12)
    return np.array(list(map(NormalDist().inv_cdf, quantiles.tolist())))
