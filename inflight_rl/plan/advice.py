"""Compares the policies, and searches for the least staleness and the fewest slots that cost no speed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from contracts.config.scheduling import MOST_STALENESS
from inflight_rl.plan.scenario import Scenario
from inflight_rl.plan.simulation import simulate
from inflight_rl.plan.trace import Prediction, staleness_limit_s, summarize
from orchestrator.scheduling.policies import policy_names

TOLERANCE = 0.05
_SLOT_STRIDE = 1.15


@dataclass(frozen=True)
class Recommendation:
    max_inflight_rollouts: int
    max_staleness: int
    prediction: Prediction


class Adviser:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._known: dict[str, Prediction] = {}

    def predict(self, **keys: Any) -> Prediction:
        scenario = self._scenario.with_keys(**keys)
        config = scenario.config.model_dump_json()
        if config not in self._known:
            self._known[config] = summarize(scenario, simulate(scenario))
        return self._known[config]

    def policies(self) -> dict[str, Prediction]:
        predictions = {policy: self.predict(policy=policy) for policy in policy_names()}
        return predictions | {"synchronous": self.predict(policy="reserve", max_staleness=0)}

    def recommend(self) -> Recommendation:
        """Within `TOLERANCE` of what a generous bound gives: the least staleness, and with that the fewest slots."""
        scenario, now = self._scenario, self.predict()
        # Only a model of the servers can tell what more slots cost. At 4 times its knee they are 80% busy.
        slots = scenario.config.slots
        most_slots = max(slots, min(2 * slots, math.ceil(4 * (scenario.saturates_at or 0))))
        floor_s = max(seconds for name, seconds in now.limits.items() if name != "staleness")
        guess = staleness_for(now, floor_s * (1 + TOLERANCE))
        generous = min(math.ceil(max(now.cycles_s) / floor_s) + 2, MOST_STALENESS, scenario.steps - 1)

        def at(slots: int, staleness: int) -> Prediction:
            return self.predict(max_inflight_rollouts=slots, max_staleness=staleness)

        goal_s = at(most_slots, generous).seconds_per_step * (1 + TOLERANCE)
        bound = _least(range(generous + 1), guess, lambda each: at(most_slots, each).seconds_per_step <= goal_s)
        # Under a bound that only just suffices, finished groups age while a step waits for a straggler.
        while bound < generous and _is_fresher(at(most_slots, bound + 1), at(most_slots, bound)):
            bound += 1
        choices = _slot_choices(most_slots, scenario.config.rollouts_per_example)
        in_use = most_slots * at(most_slots, bound).slot_use
        slots = _least(choices, in_use, lambda each: at(each, bound).seconds_per_step <= goal_s)
        return Recommendation(slots, bound, at(slots, bound))


def _is_fresher(first: Prediction, second: Prediction) -> bool:
    return first.mean_staleness < second.mean_staleness * (1 - TOLERANCE)


def staleness_for(prediction: Prediction, step_s: float) -> int:
    """The least bound that, taken alone, allows steps of `step_s`."""
    bounds = range(min(MOST_STALENESS, len(prediction.cycles_s) - 1) + 1)
    return next((each for each in bounds if staleness_limit_s(prediction.cycles_s, each) <= step_s), bounds[-1])


def _slot_choices(most: int, group_size: int) -> list[int]:
    rungs = (most / _SLOT_STRIDE**down for down in range(1, math.ceil(math.log(most, _SLOT_STRIDE)) + 1))
    return sorted({most} | {int(rung) // group_size * group_size or math.ceil(rung) for rung in rungs})


def _least(values: Sequence[int], guess: float, is_enough: Callable[[int], bool]) -> int:
    """The first of the rising `values` that is enough, as the last one is. Each try is a simulation, hence `guess`."""
    low, high = -1, len(values) - 1  # values[low] is not enough, and values[high] is
    probe = next((index for index, value in enumerate(values) if value >= guess), high)
    stride = 1
    while high - low > 1:
        if not low < probe < high:
            probe = high - 1 if stride == 1 else (low + high) // 2
        if is_enough(values[probe]):
            high, probe = probe, probe - stride
        else:
            low, probe = probe, probe + stride
        stride *= 2
    return values[high]
