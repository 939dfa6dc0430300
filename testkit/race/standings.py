"""From the arms' curves to figures."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from testkit.figure import Figure


@dataclass(frozen=True)
class Curve:
    """The held-out reward after each step, from the base model's at 0 s."""

    seconds: list[float]  # since the command
    rewards: list[float]

    def seconds_to(self, reward: float) -> float:
        """Between two steps, in proportion. The first step is the earliest that counts."""
        step = next(step for step, reached in enumerate(self.rewards) if step and reached >= reward)
        around = slice(max(step - 1, 1), step + 1)
        return float(np.interp(reward, self.rewards[around], self.seconds[around]))

    @property
    def best(self) -> float:
        """The base model's reward does not count."""
        return max(self.rewards[1:])

    def has_reached(self, reward: float) -> bool:
        """And has the two steps that `step_s` needs."""
        return len(self.rewards) > 2 and self.best >= reward

    @property
    def step_s(self) -> float:
        """After the first, which holds the start."""
        return (self.seconds[-1] - self.seconds[1]) / (len(self.seconds) - 2)

    def shown(self, arm: str) -> "Curve":
        points = "  ".join(f"{at:.1f}s:{reward:.2f}" for at, reward in zip(self.seconds, self.rewards, strict=True))
        print(f"{arm}: {points}", file=sys.stderr, flush=True)
        return self


Repeat = dict[str, Curve]  # by arm


class Standings:
    def __init__(self, name: str, threshold: float) -> None:
        self._name, self._threshold = name, threshold
        self._repeats: list[Repeat] = []

    def add(self, **curves: Curve) -> None:
        self._repeats.append(curves)

    def sooner_than(self, peer: str, target: float) -> Figure:
        ours, theirs = self._both(peer, lambda curve, repeat: curve.seconds_to(self._reached(repeat)))
        details = {"our_s": ours, "peer_s": theirs, "reward": [round(self._reached(each), 2) for each in self._repeats]}
        return Figure(f"{self._name}: sooner than {peer}", _over(theirs, ours), target, details=details)

    def steps_faster_than(self, peer: str, target: float) -> Figure:
        ours, theirs = self._both(peer, lambda curve, _: curve.step_s)
        details = {"our_s": ours, "peer_s": theirs}
        return Figure(f"{self._name}: steps a second, over {peer}", _over(theirs, ours), target, details=details)

    def reward_beside(self, peer: str, target: float) -> Figure:
        ours, theirs = self._both(peer, lambda curve, _: curve.rewards[-1])
        level, _ = self._both(peer, lambda curve, repeat: curve.rewards[len(repeat[peer].rewards) - 1])
        details = {"ours": ours, "peer": theirs, "ours_after_as_many_steps": level}
        return Figure(f"{self._name}: final reward, over {peer}", _over(ours, theirs), target, details=details)

    def _reached(self, repeat: Repeat) -> float:
        """The threshold, unless an arm ran out of steps below it: then the most that all have reached."""
        return min(self._threshold, *(curve.best for curve in repeat.values()))

    def _both(self, peer: str, measure: Callable[[Curve, Repeat], float]) -> list[list[float]]:
        return [[round(measure(repeat[arm], repeat), 3) for repeat in self._repeats] for arm in ("ours", peer)]


def _over(numerators: list[float], denominators: list[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]
