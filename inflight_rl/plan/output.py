"""A scenario's plan, as a row of JSON and as text."""

import math
from collections.abc import Iterator
from typing import Any

from inflight_common.text import printable
from inflight_rl.plan.advice import TOLERANCE, Adviser, staleness_for
from inflight_rl.plan.measured import MeasuredRun
from inflight_rl.plan.scenario import Scenario
from inflight_rl.plan.trace import Prediction

_LIMITS = {
    "slots": "the slots",
    "trainer": "the trainer",
    "staleness": "the staleness bound",
    "servers": "the servers",
    "env_limit": "an environment's own cap",
}


def _figures(prediction: Prediction) -> dict[str, Any]:
    names = ("seconds_per_step", "wasted", "mix_error", "length_bias", "mean_staleness", "slot_use")
    return {name: round(getattr(prediction, name), 6) + 0.0 for name in names} | {"limit": prediction.limit}


def plan_row(scenario: Scenario, measured: MeasuredRun | None, compare: bool) -> dict[str, Any]:
    adviser = Adviser(scenario)
    row = {"name": scenario.name, **_figures(adviser.predict())}
    if measured:
        row["measured_seconds_per_step"] = round(measured.seconds_per_step, 6)
    if compare:
        advice = adviser.recommend()
        row["limits"] = {name: round(seconds, 6) for name, seconds in adviser.predict().limits.items()}
        row["policies"] = {name: _figures(prediction) for name, prediction in adviser.policies().items()}
        row["recommended"] = {
            "max_inflight_rollouts": advice.max_inflight_rollouts,
            "max_staleness": advice.max_staleness,
            **_figures(advice.prediction),
        }
    return row


def plan_lines(scenario: Scenario, measured: MeasuredRun | None) -> Iterator[str]:
    config, adviser = scenario.config, Adviser(scenario)
    size = f"{config.batch_tokens} tokens" if config.batch_tokens else f"{config.batch_size} rollouts"
    limits = f"{config.slots} slots, max_staleness {config.max_staleness}"
    yield f"{printable(scenario.name)}: {scenario.steps} simulated steps of {size}, {limits}"
    if measured:
        own = measured.scenario.config
        yield (
            f"  The run took {_seconds(measured.seconds_per_step)} s a step, "
            f"with {own.slots} slots and max_staleness {own.max_staleness}."
        )
        if measured.omits_discarded_work:
            yield "  It also spent time on rollouts that were not trained, which this plan leaves out."
    yield "    policy        s a step  staleness  wasted  mix error  length bias  slots used"
    for policy, each in adviser.policies().items():
        yield (
            f"  {'>' if policy == config.policy else ' '} {policy:<12}{_seconds(each.seconds_per_step):>10}"
            f"{each.mean_staleness:>11.1f}{each.wasted:>8.0%}{each.mix_error:>11.3f}"
            f"{each.length_bias:>z13.0%}{each.slot_use:>12.0%}"
        )
    now = adviser.predict()
    alone = ", ".join(f"{_LIMITS[limit]} {_seconds(seconds)}" for limit, seconds in now.limits.items())
    yield f"  Limited by {_LIMITS[now.limit]}. Seconds a step that each limit would allow: {alone}."
    advice = adviser.recommend()
    best = advice.prediction
    yield (
        f"  Recommended: max_inflight_rollouts = {advice.max_inflight_rollouts}, max_staleness = {advice.max_staleness}"
        f" ({_seconds(best.seconds_per_step)} s a step at mean staleness {best.mean_staleness:.1f}). "
        f"A looser bound gains less than {TOLERANCE:.0%}."
    )
    train_s = now.limits["trainer"]
    if scenario.saturates_at is None and 0 < 1.25 * train_s < now.limits["slots"]:
        yield (
            f"  With servers to match, keeping the trainer busy would take at least "
            f"{math.ceil(config.slots * now.limits['slots'] / train_s)} slots "
            f"and max_staleness {staleness_for(now, train_s)}."
        )
    yield ""


def _seconds(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else f"{value:.3g}"
