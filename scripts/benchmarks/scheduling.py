"""Reserving against its two peers, on virtual time: synchronous training, and dropping what goes stale."""

from concurrent.futures import ProcessPoolExecutor
from itertools import product

from inflight_rl.plan.advice import Adviser
from inflight_rl.plan.scenario import Scenario
from inflight_rl.plan.simulation import Simulation
from inflight_rl.plan.trace import Prediction, summarize
from inflight_rl.plan.workloads import read_workloads
from orchestrator.scheduling.core.lane import LaneSpec
from scripts.benchmarks.drop_stale import DropStale
from scripts.benchmarks.orchestration.rig import REPEATS
from testkit import ROOT
from testkit.figure import Figure

_WORKLOADS = ROOT / "configs" / "workloads.toml"


def _dropping(scenario: Scenario) -> Prediction:
    lanes = [LaneSpec(env.name, len(env.costs), env.config) for env in scenario.envs]
    trace = Simulation(scenario, DropStale(scenario.config, lanes, scenario.seed).handle).run()
    for group in trace.groups.values():  # it works on past the last step
        if (group.step or 0) > scenario.steps:
            group.step = None
    return summarize(scenario, trace)


def _figures(outcome: Prediction) -> dict[str, float]:
    names = ("seconds_per_step", "mean_staleness", "wasted", "mix_error", "length_bias")
    return {name: round(getattr(outcome, name), 3) for name in names}


def _simulate(name: str, design: str, seed: int) -> Prediction:
    scenario = read_workloads(_WORKLOADS)[name].scenario(name, seed)
    if design == "drop_stale":
        return _dropping(scenario)
    return Adviser(scenario).predict(**({"max_staleness": 0} if design == "synchronous" else {}))


def run() -> list[Figure]:
    """The spread is over seeds. The details are those of the first."""
    names, seeds = list(read_workloads(_WORKLOADS)), range(REPEATS)
    cases = [*product(names, ["drop_stale"], [0]), *product(names, ["reserve", "synchronous"], seeds)]
    with ProcessPoolExecutor() as processes:
        outcomes = dict(zip(cases, processes.map(_simulate, *zip(*cases, strict=True)), strict=True))
    step_s = {case: outcome.seconds_per_step for case, outcome in outcomes.items()}
    return [
        Figure(
            f"scheduling/{name}: simulated steps an hour, over synchronous training",
            [step_s[name, "synchronous", seed] / step_s[name, "reserve", seed] for seed in seeds],
            target=4.8,
            details={each: _figures(outcomes[name, each, 0]) for each in ("reserve", "synchronous", "drop_stale")},
        )
        for name in names
    ]
