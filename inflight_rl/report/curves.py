"""A run's metrics, turned from a row a step into a curve a metric."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from contracts.store.evaluations import EvalPoint, eval_points
from contracts.store.metrics import Row
from orchestrator.scheduling.reporting.health.problem import steps_text

MAX_POINTS = 500  # of a drawn curve; more steps are averaged

Values = NDArray[np.float64]
Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Level:
    """A figure that stands with the steps whose mean it is."""

    mean: float
    first: int
    last: int

    def text(self, form: str = "z.2f") -> str:
        return f"{self.mean:{form}} ({steps_text(self.first, self.last)})"


@dataclass(frozen=True)
class Curve:
    steps: Values
    values: Values

    @classmethod
    def of(cls, points: Iterable[tuple[int, float]]) -> Self:
        return cls(*np.array(list(points), dtype=np.float64).reshape(-1, 2).T)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: slice) -> "Curve":
        return Curve(self.steps[part], self.values[part])

    def level(self) -> Level:
        return Level(float(self.values.mean()), int(self.steps[0]), int(self.steps[-1]))

    def between(self, first: float, last: float) -> "Curve":
        inside = (first <= self.steps) & (self.steps <= last)
        return Curve(self.steps[inside], self.values[inside])

    def near(self, step: float, count: int) -> "Curve":
        """The `count` steps nearest to this one."""
        nearest = np.argsort(abs(self.steps - step), kind="stable")[:count]
        return self[nearest.min() : nearest.max() + 1]

    def averaged(self, width: int) -> "Curve":
        """A point for each `width` steps, at the last of them."""
        starts = np.arange(0, len(self), width)
        ends = np.minimum(starts + width, len(self))
        return Curve(self.steps[ends - 1], np.add.reduceat(self.values, starts) / (ends - starts))

    def drawn(self) -> dict[str, list[float]]:
        curve = self.averaged(math.ceil(len(self) / MAX_POINTS)) if len(self) > MAX_POINTS else self
        return {"x": curve.steps.astype(int).tolist(), "y": [float(f"{y:.5g}") for y in curve.values.tolist()]}


@dataclass
class EnvCurves:
    metrics: dict[str, Curve] = field(default_factory=dict)
    components: dict[str, Curve] = field(default_factory=dict)
    evaluations: list[EvalPoint] = field(default_factory=list)

    @property
    def reward(self) -> Curve:
        return self.metrics.get("reward", Curve.of([]))

    def between(self, first: float, last: float, last_evaluation: float) -> "EnvCurves":
        def cut(curves: dict[str, Curve]) -> dict[str, Curve]:
            return {name: part for name, curve in curves.items() if len(part := curve.between(first, last))}

        evaluations = [each for each in self.evaluations if first <= each.step <= last_evaluation]
        return EnvCurves(cut(self.metrics), cut(self.components), evaluations)


def run_curves(rows: Iterable[Row]) -> dict[str, Curve]:
    points: dict[str, Points] = defaultdict(list)
    for row in rows:
        idle = {f"slots_idle.{cause}": share for cause, share in row.get("slots_idle", {}).items()}
        _collect(points, row["step"] - 1, {"held_out_loss": row.get("held_out_loss_before")})
        _collect(points, row["step"], row | idle)
    return {
        name: Curve.of(found) for name, found in points.items() if name not in ("step", "time", "held_out_loss_before")
    }


def env_curves(rows: Iterable[Row]) -> dict[str, EnvCurves]:
    envs: dict[str, EnvCurves] = defaultdict(EnvCurves)
    metrics: dict[str, dict[str, Points]] = defaultdict(lambda: defaultdict(list))
    components: dict[str, dict[str, Points]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        step, of_batch, of_trainer = row["step"], row.get("env", {}), row.get("train_env", {})
        for name in of_batch | of_trainer:  # a replay has only the trainer's
            values = of_trainer.get(name, {}) | of_batch.get(name, {})
            _collect(metrics[name], step, values)
            _collect(components[name], step, values.get("components", {}))
        for name, point in eval_points(row).items():
            envs[name].evaluations.append(point)
    for name in metrics:
        envs[name].metrics = {key: Curve.of(found) for key, found in metrics[name].items()}
        envs[name].components = {key: Curve.of(found) for key, found in components[name].items()}
    return dict(envs)


def _collect(points: dict[str, Points], step: int, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if type(value) in (int, float):  # a number that was not finite is stored as null
            points[name].append((step, value))
