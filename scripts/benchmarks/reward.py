"""Time to a held-out reward on one turn, and seconds a step, beside TRL's GRPOTrainer."""

from dataclasses import replace

from scripts.benchmarks.race import arms
from testkit.figure import Figure
from testkit.race.standings import Standings
from testkit.race.task import Race

RACE = Race(steps=10, threshold=0.85, lr=2e-5)
REPEATS = 3


def run() -> list[Figure]:
    standings = Standings("reward", RACE.threshold)
    for race in (replace(RACE, seed=seed) for seed in range(REPEATS)):
        standings.add(ours=arms.ours(race, max_staleness=1), trl=arms.trl(race))
    return [standings.sooner_than("trl", 3.0), standings.steps_faster_than("trl", 3.0)]
