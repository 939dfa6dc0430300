"""Where a noisy curve moved from one level to another."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inflight_rl.report.curves import Curve, Level, Values

_LEAST_NOISE = 1e-9  # a reward that is relative to its group has means that differ only by rounding
_LEVEL = 8  # points that make a level, on either side of a jump
_JUMP = 2  # points that a jump may take


@dataclass(frozen=True)
class Shift:
    before: Level
    after: Level
    start: int  # the first step that is clearly off the old level

    @property
    def end(self) -> int:
        """The first step that is near the new level."""
        return self.after.first

    @property
    def size(self) -> float:
        return self.after.mean - self.before.mean

    @property
    def middle(self) -> float:
        return (self.before.mean + self.after.mean) / 2


def noise(values: Values) -> float:
    """The standard deviation of one point. Taken from neighbours' differences, so that a trend adds little."""
    differences = np.sort(abs(np.diff(values)))[:-1]  # the largest may be the very change that is looked for
    return max(float(np.sqrt(np.mean(differences**2) / 2)) if len(differences) else 0.0, _LEAST_NOISE)


def rise(curve: Curve) -> Shift | None:
    """The largest lasting rise, if it is five standard errors or more."""
    width = min(max(3, len(curve) // 8), 50)
    if len(curve) < 2 * width:
        return None
    means = sliding_window_view(curve.values, width).mean(axis=1)
    high = width + int(np.argmax(means[width:] - np.minimum.accumulate(means)[:-width]))
    low = int(np.argmin(means[: high - width + 1]))
    if means[high] - means[low] < 5 * noise(curve.values) * np.sqrt(2 / width):
        return None
    return _located(curve.between(curve.steps[low], curve.steps[high + width - 1]), means[low], means[high])


def fall(curve: Curve) -> Shift | None:
    shift = rise(Curve(curve.steps, -curve.values))
    return shift and replace(shift, before=_negated(shift.before), after=_negated(shift.after))


def _negated(level: Level) -> Level:
    return replace(level, mean=-level.mean)


def jump(curve: Curve, least: float) -> Shift | None:
    """A sudden rise that no steady slope explains. Coarser views are tried too, since sudden is relative to the run."""
    width, span = 1, 2 * _LEVEL + _JUMP
    places = np.r_[:_LEVEL, span - _LEVEL : span]
    design = np.column_stack([places >= _LEVEL, places, np.ones(len(places))])  # a step, a slope and a level
    fit = np.linalg.pinv(design)
    while len(curve) >= width * span:
        coarse = curve.averaged(width)
        windows = sliding_window_view(coarse.values, span)[:, places]
        before, after = windows[:, :_LEVEL].mean(axis=1), windows[:, _LEVEL:].mean(axis=1)
        sizes, residuals = windows @ fit[0], windows - windows @ (design @ fit)
        errors = np.sqrt((residuals**2).sum(axis=1) / (len(places) - 3)) * np.linalg.norm(fit[0])
        large = np.minimum(sizes, after - before) >= max(least, _LEAST_NOISE)
        sudden = large & (sizes > 5.5 * errors) & (sizes > 0.75 * (after - before))
        if sudden.any():
            best = int(np.argmax(sudden * sizes / (errors + _LEAST_NOISE)))
            return _located(curve.between(coarse.steps[best], coarse.steps[best + span - 1]), before[best], after[best])
        width *= 2
    return None


def _located(curve: Curve, before: float, after: float) -> Shift:
    # The old level was picked for being extreme. All that precedes the climb is a fairer measure of it.
    before = curve.values[: max(1, _crossing(curve, before, after, 0.35))].mean()
    start, end = (_crossing(curve, before, after, mark) for mark in (0.2, 0.8))
    return Shift(curve[:start].level(), curve[end:].level(), int(curve.steps[start]))


def _crossing(curve: Curve, before: float, after: float, mark: float) -> int:
    """Where the running sum of the distance to the mark turns, which one stray point hardly moves."""
    progress = (curve.values - before) / (after - before)
    return min(int(np.argmax(np.cumsum(mark - progress))) + 1, len(curve) - 1)
