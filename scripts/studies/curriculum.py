"""Sampled tokens to a held-out reward, with a curriculum and without, on FrozenLake at many sizes."""

import math
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

from scripts.benchmarks.launching import Training
from scripts.studies import cut_game, running
from scripts.studies.running import Settings
from testkit.runs import merged
from testkit.studies import Figures, Interval, Results, Table

TUNING_SEEDS, SEEDS = range(100, 102), range(1, 6)
GAIN = 0.25  # over the warm-up's held-out reward
_MOST_TOKENS = 100_000
_SHOWN, _BEYOND = [3, 4, 5, 6], [8, 10]  # the sizes of map that the warm-up shows, and the others
_POOLS = {"easy_reward": 0.95, "hard_reward": 0.05, "easy_share": 0.1, "hard_share": 0.25}
_RIVALS = "scripts.studies.rival_rules"


def _settings(changes: Settings, each_env: Settings | None = None, all_learnable: bool = False) -> Settings:
    args = {"system_prompt": "", "size": _SHOWN if all_learnable else _SHOWN + _BEYOND, "train": 180, "held_out": 240}
    lake = {"id": "frozen-lake", "args": args}
    noise = {"id": "testkit.envs.noise", "name": "noise", "args": args | {"size": 4, "held_out": 0}}
    envs = [lake] if all_learnable else [lake | {"weight": 3}, noise]
    study = {
        "max_steps": 10_000,
        "model": {"max_seq_len": 128},
        "sft": {"steps": 1500, "args": {"size": _SHOWN, "count": 4000}},
        "orchestrator": {
            "env": [env | (each_env or {}) for env in envs],
            "eval": {"env": [lake], "interval": 10},
            **changes,
        },
        "trainer": {"schedule": "constant", "lr": 7e-4},
    }
    return merged(running.recipe("game"), study)


UNIFORM, OURS = "uniform", "curriculum"
ARMS = {
    UNIFORM: _settings({}),
    "dynamic sampling": _settings({"dynamic_sampling": True}),
    "pools": _settings({}, {"pools": _POOLS}),
    OURS: _settings({"curriculum": {}}),
    "RLVE's levels": _settings({"curriculum": {"difficulty": f"{_RIVALS}:rlve"}}),
    "all learnable, uniform": _settings({}, all_learnable=True),
    "all learnable, curriculum": _settings({"curriculum": {}}, all_learnable=True),
}
RULES = {"rules: none": ARMS[UNIFORM], "rules: progress and frontier": ARMS[OURS]} | {
    f"rules: {name} for the {kind}": _settings({"curriculum": {kind: f"{_RIVALS}:{name.lower()}"}})
    for name, kind in (("SEC", "mix"), ("DUMP", "mix"), ("SEC", "difficulty"), ("RLVE", "difficulty"))
}


def train(settings: Settings, seed: int) -> Figures:
    """Until it has gained enough, or sampled too much. Tokens of groups that are filtered out count too."""
    settings = cut_game.after_warm_up(settings, seed) | {"seed": seed}
    with tempfile.TemporaryDirectory() as folder, Training(Path(folder), settings) as training:

        def ended() -> bool:
            time.sleep(1)
            curve = _curve(training.folder.metrics.merged())
            return bool(curve) and (curve[-1][0] > _MOST_TOKENS or curve[-1][1] >= curve[0][1] + GAIN)

        training.seconds_until(ended)
        rows = training.folder.metrics.merged()
    shares = [row["env"].get("noise", {}).get("share", 0) for row in rows if "env" in row]
    return {"curve": _curve(rows), "noise_share": round(statistics.fmean(shares[len(shares) // 2 :]), 3)}


def _curve(rows: list[Figures]) -> list[tuple[int, float]]:
    tokens, curve = 0, []
    for row in rows:
        tokens += round(row.get("tokens_per_s", 0) * row.get("step_s", 0))
        if "eval" in row:
            curve.append((tokens, round(statistics.fmean(row["eval"].values()), 4)))
    return curve


def tokens_to_gain(row: Figures) -> float:
    """Between two evaluations, in proportion. A run that never got there counts with the tokens that it had."""
    goal = row["curve"][0][1] + GAIN
    for (tokens, reward), (later, higher) in pairwise(row["curve"]):
        if higher >= goal:
            return float(tokens + (later - tokens) * (goal - reward) / (higher - reward))
    return float(row["curve"][-1][0])


def run(results: Results) -> None:
    for arms, seeds in ((RULES, TUNING_SEEDS), (ARMS, SEEDS)):
        for seed in seeds:
            for arm, settings in arms.items():
                results.once(arm, seed, settings, partial(train, settings, seed))


def table(results: Results) -> Table:
    lines: Table = [["arm", "thousands of tokens, each seed", "the curriculum's tokens over these", "noise's share"]]
    for arm in (*ARMS, *RULES):
        ours = "rules: progress and frontier" if arm in RULES else "all learnable, " * arm.startswith("all") + OURS
        if rows := results.of(arm):
            pairs = list(zip(results.of(ours), rows, strict=False))
            logs = Interval.of([math.log(tokens_to_gain(a) / tokens_to_gain(b)) for a, b in pairs] or [0])
            mean, low, high = (math.exp(logs.mean + side * min(logs.half_width, 9)) for side in (0, -1, 1))
            never = [max(reward for _, reward in row["curve"]) < row["curve"][0][1] + GAIN for row in rows]
            each = (f"{'over ' * late}{tokens_to_gain(row) / 1000:.0f}" for row, late in zip(rows, never, strict=True))
            ratio = "" if arm == ours else f"{mean:.2f} ({low:.2f} to {high:.2f})"
            lines.append([arm, ", ".join(each), ratio, f"{statistics.fmean(row['noise_share'] for row in rows):.0%}"])
    return lines
