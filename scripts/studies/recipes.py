"""Each recipe as a user runs it, and beside it a warm-up that goes on for as long as RL took."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from scripts.studies import running
from scripts.studies.drawing import Curves, band
from scripts.studies.running import Settings, final_reward, warm_reward
from testkit.runs import merged
from testkit.studies import Figures, Interval, Results, Table


@dataclass(frozen=True)
class Recipe:
    name: str
    title: str
    seeds: range  # none of which it was tuned on
    target: str
    is_met: Callable[[float, float], bool]  # by the held-out reward after the warm-up, and at the end
    longer_warm_up: Settings = field(default_factory=dict)  # what suits a warm-up that no RL follows

    def run(self, results: Results) -> None:
        settings = running.recipe(self.name)
        for seed in self.seeds:
            results.once("recipe", seed, settings, partial(running.train, settings, seed))
        longer = merged(settings, self.longer_warm_up)
        for row in results.of("recipe"):
            steps = row["warm_steps"] + round(row["rl_seconds"] / row["warm_step_seconds"])
            results.once("more warm-up", row["seed"], longer, partial(_warm_up, longer, row["seed"], steps))

    def table(self, results: Results) -> Table:
        rows = results.of("recipe")
        columns = {"after the warm-up": warm_reward, "after RL": final_reward}
        longer = {row["seed"]: statistics.fmean(row["rewards"].values()) for row in results.of("more warm-up")}
        if len(longer) == len(rows):
            columns["more warm-up instead"] = lambda row: longer[row["seed"]]
        lines = [["seed", *columns, "seconds", self.target]]
        for row in rows:
            met = "yes" if self.is_met(warm_reward(row), final_reward(row)) else "no"
            lines.append([row["seed"], *(f"{column(row):.2f}" for column in columns.values()), row["seconds"], met])
        means = (f"{Interval.of(list(map(column, rows))):.2f}" for column in columns.values())
        return [*lines, ["mean", *means, round(statistics.fmean(row["seconds"] for row in rows)), ""]]

    def curves(self, results: Results) -> Curves:
        rows = results.of("recipe")
        lines = {env: band(rows, env) for env in rows[0]["curve"]["0"]}
        return Curves(self.title, lines, len(rows), rows[0]["warm_steps"])


def _warm_up(settings: Settings, seed: int, steps: int) -> Figures:
    with running.new_run(merged(settings, {"max_steps": steps, "sft": {"steps": steps}}), seed) as config:
        running.rl("sft", config)
        return {"steps": steps, "rewards": running.evaluate(config)}


GAME = Recipe(
    "game",
    "FrozenLake on unseen maps, by a model that starts from nothing",
    range(1, 6),
    "70% of the gap to 1 closed",
    lambda warm, end: end - warm >= 0.7 * (1 - warm),
)
REASONING = Recipe(
    "reasoning",
    "Three reasoning-gym tasks at once, by a model that starts from nothing",
    range(5),
    "0.3 added to at least 0.2",
    lambda warm, end: warm >= 0.2 and end - warm >= 0.3,
    {"sft": {"schedule": "linear"}},
)
CALCULATOR = Recipe(
    "calculator",
    "SmolLM2-135M learns to call a calculator",
    range(1, 4),
    "0.2 added",
    lambda warm, end: end - warm >= 0.2,
)
