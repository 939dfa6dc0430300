"""An environment's weight: a number, or a schedule of [step, weight] points."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Annotated, Any

from pydantic import BeforeValidator

_LEAST, _MOST = 1e-9, 1e12
_EXAMPLE = "[[1, 3.0], [100, 1.0]]"

Points = list[tuple[int, float]]


def _number(given: Any) -> float:
    if type(given) not in (int, float):
        raise ValueError(f"give a number without quotes, or a schedule such as {_EXAMPLE}.")
    if given and not _LEAST <= given <= _MOST:
        raise ValueError(f"a weight is 0, or from {_LEAST:g} to {_MOST:g}.")
    return float(given)


def _checked(given: Any) -> float | Points:
    if not isinstance(given, list):
        return _number(given)
    if not given or not all(isinstance(point, list | tuple) and len(point) == 2 for point in given):
        raise ValueError(f"a schedule is a list of [step, weight] pairs, such as {_EXAMPLE}.")
    steps = [step for step, _ in given]
    if not all(type(step) is int and step >= 0 for step in steps):
        raise ValueError(f"each pair of a schedule begins with a step, a whole number of 0 or more, as in {_EXAMPLE}.")
    for earlier, later in pairwise(steps):
        if later <= earlier:
            raise ValueError(f"step {later} follows step {earlier}. List each once, in rising order.")
    return [(step, _number(weight)) for step, weight in given]


Weight = Annotated[float | Points, BeforeValidator(_checked)]


class WeightSchedule:
    """It runs straight between its points, and is flat beyond them."""

    def __init__(self, weight: float | Points) -> None:
        self.points = weight if isinstance(weight, list) else [(1, weight)]
        ends = (step for (_, before), (step, _) in pairwise([*self.points, (math.inf, 0)]) if before)
        self.ends_at = max(ends, default=0)  # the step from which it is 0 for good

    def at(self, step: int) -> float:
        index = bisect_right(self.points, step, key=itemgetter(0))
        if index in (0, len(self.points)):
            return self.points[max(index - 1, 0)][1]
        (first, start), (last, end) = self.points[index - 1 : index + 1]
        return start + (end - start) * ((step - first) / (last - first))

    def first_positive(self, step: int) -> float:
        """The first step from this one on at which it is above 0. Infinite if there is none."""
        if step >= self.ends_at:
            return math.inf
        rises = (max(step, first + 1) for (first, _), (last, end) in pairwise(self.points) if end and last >= step)
        return step if self.at(step) else next(rises)


def shares_at(schedules: Sequence[WeightSchedule], step: int) -> list[float]:
    weights = [schedule.at(step) for schedule in schedules]
    total = sum(weights)
    return [weight / total for weight in weights]


def first_empty_step(schedules: Sequence[WeightSchedule]) -> int | None:
    """The first at which every weight is 0. Their sum runs straight between the points, so it is one of those."""
    steps = sorted({1, *(step for schedule in schedules for step, _ in schedule.points if step)})
    return next((step for step in steps if not any(schedule.at(step) for schedule in schedules)), None)
