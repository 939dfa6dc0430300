"""Time to a held-out reward on two turns with a slow tool between them, beside TRL and our own synchronous training."""

from dataclasses import replace

from scripts.benchmarks.race import arms
from testkit.figure import Figure
from testkit.race.standings import Standings
from testkit.race.task import Race

RACE = Race(steps=5, threshold=0.85, lr=2e-5, task="last word", batch_size=16, group_size=4, turns=2, tool_median_s=1.5)
MAX_STALENESS = 4
OUR_STEPS = 8  # stale rollouts may teach less in a step
REPEATS = 3
_OUT_OF_REACH = 2.0  # no reward is above 1, so every arm runs to its last step


def run() -> list[Figure]:
    standings = Standings("tools", RACE.threshold)
    for seed in range(REPEATS):
        race = replace(RACE, seed=seed, threshold=_OUT_OF_REACH)
        ours = arms.ours(replace(race, steps=OUR_STEPS), MAX_STALENESS)
        standings.add(ours=ours, synchronous=arms.ours(race, 0), trl=arms.trl(race))
    return [
        standings.sooner_than("trl", 3.0),
        standings.sooner_than("synchronous", 2.0),
        standings.reward_beside("trl", 0.95),
        standings.reward_beside("synchronous", 0.95),
    ]
