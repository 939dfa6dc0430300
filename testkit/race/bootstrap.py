"""How much sooner one arm reaches a reward than another, over seeds, with runs that never do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from testkit.race.standings import Curve

_RESAMPLES = 20_000


class Lead(NamedTuple):
    """The ratio of the median times, with its 95% percentile bootstrap interval."""

    ratio: float
    low: float
    high: float


def finish_s(curve: Curve, threshold: float) -> float:
    return curve.seconds_to(threshold) if curve.best >= threshold else math.inf


def lead(ours: Sequence[Curve], theirs: Sequence[Curve], threshold: float) -> Lead:
    """Each doubt goes against us: our run that never gets there takes for ever, and theirs ends with its last step.

    The arms are resampled apart, since one seed draws different examples and samples in different systems.
    """
    our_s = np.array([finish_s(curve, threshold) for curve in ours])
    their_s = np.array([min(finish_s(curve, threshold), curve.seconds[-1]) for curve in theirs])
    rng = np.random.default_rng(0)
    our_medians, their_medians = (np.median(rng.choice(each, (_RESAMPLES, len(each))), 1) for each in (our_s, their_s))
    low, high = np.quantile(their_medians / our_medians, [0.025, 0.975])
    return Lead(float(np.median(their_s) / np.median(our_s)), float(low), float(high))
