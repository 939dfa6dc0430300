"""Races to a held-out reward. Each system's rate is tuned on one grid, and then it races on other seeds."""

import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from scripts.benchmarks import reward, tools
from scripts.benchmarks.race import arms
from scripts.studies import recipe_race
from testkit.race.bootstrap import finish_s, lead
from testkit.race.puzzles import JUDGED_EVERY
from testkit.race.standings import Curve
from testkit.race.task import Race
from testkit.studies import Figures, Results, Table

TUNING_SEEDS, SEEDS = range(100, 102), range(1, 7)
_OURS = "inflight-rl"


@dataclass(frozen=True)
class Arm:
    start: Callable[..., Curve]
    steps: int  # after which it has never got there
    options: dict[str, object]
    synchronous: bool = False  # it learns the same whatever the tools' latency, so it is tuned without any


@dataclass(frozen=True)
class Contest:
    race: Race
    arms: dict[str, Arm]
    rates: tuple[float, ...] = (5e-6, 1e-5, 2e-5)
    judged_every: int = 1  # steps

    def run(self, results: Results) -> None:
        """Seed by seed, so that a change in the machine's speed touches all arms alike."""
        for tuned, seed in enumerate(TUNING_SEEDS):
            for name, arm in self.arms.items():
                race = replace(self.race, tool_median_s=0.0) if arm.synchronous else self.race
                for lr in self._rates_left(results, name, tuned):
                    _once(results, _tuning(name, lr), arm, replace(race, lr=lr), seed)
        for seed in SEEDS:
            for name, arm in self.arms.items():
                _once(results, name, arm, replace(self.race, lr=self._best_rate(results, name)), seed)

    def table(self, results: Results) -> Table:
        lines: Table = [["system", "rate", "seconds, each seed", "median", "seconds a step", "our lead"]]
        for name in self.arms:
            if curves := _curves(results, name):
                times = [finish_s(curve, self.race.threshold) for curve in curves]
                sooner = lead(_curves(results, _OURS), curves, self.race.threshold)
                lines.append(
                    [
                        name,
                        f"{self._best_rate(results, name):g}",
                        ", ".join(map(_seconds, times)),
                        _seconds(statistics.median(times)),
                        f"{statistics.median(curve.step_s for curve in curves) / self.judged_every:.2f}",
                        "" if name == _OURS else f"{sooner.ratio:.1f} ({sooner.low:.1f} to {sooner.high:.1f})",
                    ]
                )
        return lines

    def _best_rate(self, results: Results, name: str) -> float:
        return self._rates_left(results, name, len(TUNING_SEEDS))[0]

    def _rates_left(self, results: Results, name: str, tuned: int) -> list[float]:
        """Best first. Each tuning seed drops the rate with the most shortfall from the threshold, or else most time."""
        if not tuned:
            return list(self.rates)

        def cost(lr: float) -> tuple[float, float]:
            curves, threshold = _curves(results, _tuning(name, lr))[:tuned], self.race.threshold
            shortfall = sum(max(threshold - curve.best, 0) for curve in curves)
            return shortfall, sum(finish_s(curve, threshold) for curve in curves)

        return sorted(self._rates_left(results, name, tuned - 1), key=cost)[:-1]


def _once(results: Results, label: str, arm: Arm, race: Race, seed: int) -> None:
    race = replace(race, steps=arm.steps)
    results.once(label, seed, [asdict(race), arm.options], partial(_measure, arm, replace(race, seed=seed)))


def _measure(arm: Arm, race: Race) -> Figures:
    curve = arm.start(race, **arm.options)
    return {"seconds": [round(at, 1) for at in curve.seconds], "rewards": [round(each, 4) for each in curve.rewards]}


def _curves(results: Results, label: str) -> list[Curve]:
    return [Curve(row["seconds"], row["rewards"]) for row in results.of(label)]


def _tuning(name: str, lr: float) -> str:
    return f"{name} at {lr:g}"


def _seconds(seconds: float) -> str:
    return "never" if math.isinf(seconds) else f"{seconds:.0f}"


# TRL's asynchronous trainer fills a step by tokens. These budgets hold about as many rollouts as the others' batches.
REWARD = Contest(
    reward.RACE,
    {
        _OURS: Arm(arms.ours, 15, {"max_staleness": 1}),
        "TRL": Arm(arms.trl, 15, {}),
        "TRL async, patched": Arm(arms.async_trl, 15, {"max_staleness": 1, "token_budget": 144}),
    },
)
TOOLS = Contest(
    tools.RACE,
    {
        _OURS: Arm(arms.ours, 15, {"max_staleness": tools.MAX_STALENESS}),
        "inflight-rl, synchronous": Arm(arms.ours, 10, {"max_staleness": 0}, synchronous=True),
        "TRL": Arm(arms.trl, 10, {}, synchronous=True),
        "TRL async, patched": Arm(arms.async_trl, 15, {"max_staleness": tools.MAX_STALENESS, "token_budget": 384}),
    },
)
RECIPE = Contest(
    Race(steps=240, threshold=0.45, lr=6e-4, task="reasoning"),
    {_OURS: Arm(recipe_race.ours, 240, {}), "TRL": Arm(recipe_race.trl, 240, {})},
    rates=(3e-4, 6e-4, 1.2e-3),
    judged_every=JUDGED_EVERY,
)
