"""What a looser bound on staleness costs, with and without the off-policy correction."""

import statistics

from scripts.studies import cut_game
from scripts.studies.drawing import Curves
from scripts.studies.running import Settings, final_reward
from testkit.studies import Interval, Results, Table

SEEDS = range(1, 6)
_UNCORRECTED = {"loss": "ppo", "correction": "none"}  # with one minibatch, the plain policy gradient


def _arm(bound: int, algorithm: Settings) -> Settings:
    """With a slot for every place in the window, so that rollouts do get as stale as the bound allows."""
    slots = cut_game.settings({})["orchestrator"]["batch_size"] * (bound + 1)
    orchestrator = {"max_staleness": bound, "max_inflight_rollouts": slots}
    return {"orchestrator": orchestrator, "trainer": {"algorithm": algorithm}}


ARMS = {"0": _arm(0, {})} | {  # on fresh rollouts, both losses have the same gradient
    f"{bound}, {name}": _arm(bound, algorithm)
    for bound in (2, 8, 32)
    for name, algorithm in (("corrected", {}), ("uncorrected", _UNCORRECTED))
}
ARMS |= {f"{bound}, centered": _arm(bound, {"loss": "score_centering"}) for bound in (8, 32)}


def run(results: Results) -> None:
    cut_game.run_arms(ARMS, SEEDS, results)


def table(results: Results) -> Table:
    """Each run is set against its own seed's at a bound of 0, which shares its warm-up.

    Times compare only within one sitting of the study, since the next may be on another machine.
    """
    fresh = {row["seed"]: row for row in results.of("0")}
    against_fresh = "final, less that at 0", "time, over that at 0"
    lines: Table = [["max_staleness", "mean staleness", "reward at step 50", "final reward", *against_fresh]]
    for arm in ARMS:
        if rows := results.of(arm):
            staleness = statistics.fmean(row["staleness"] for row in rows)
            early = Interval.of([row["curve"]["50"]["frozen-lake"] for row in rows])
            final = Interval.of(list(map(final_reward, rows)))
            gap = Interval.of([final_reward(row) - final_reward(fresh[row["seed"]]) for row in rows])
            time = Interval.of([row["rl_seconds"] / fresh[row["seed"]]["rl_seconds"] for row in rows])
            against = (f"{gap:+.2f}", f"{time:.2f}") if arm != "0" else ("", 1)
            lines.append([arm, f"{staleness:.1f}", f"{early:.2f}", f"{final:.2f}", *against])
    return lines


def curves(results: Results) -> Curves:
    return cut_game.curves("FrozenLake under each bound on staleness", list(ARMS), results)
