"""What a looser bound on staleness costs, with and without the off-policy correction."""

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


def run(results: Results) -> None:
    cut_game.run_arms(ARMS, SEEDS, results)


def table(results: Results) -> Table:
    fresh = {row["seed"]: final_reward(row) for row in results.of("0")}
    lines: Table = [["bound", "mean staleness", "final reward", "against a bound of 0", "worst seed", "seconds"]]
    for arm in ARMS:
        if rows := results.of(arm):
            rewards, gaps = list(map(final_reward, rows)), [final_reward(row) - fresh[row["seed"]] for row in rows]
            staleness, seconds = (Interval.of([row[key] for row in rows]) for key in ("staleness", "rl_seconds"))
            against = f"{Interval.of(gaps):+.2f}" if arm != "0" else ""
            figures = f"{Interval.of(rewards):.2f}", against, f"{min(rewards):.2f}", f"{seconds:.0f}"
            lines.append([arm, f"{staleness.mean:.1f}", *figures])
    return lines


def curves(results: Results) -> Curves:
    return cut_game.curves("FrozenLake under each bound on staleness", list(ARMS), results)
