"""Each preset, LoRA and distillation, on one task."""

import os
from functools import partial

from contracts.config.algorithm import PRESETS
from scripts.studies import cut_game
from scripts.studies.drawing import Curves
from scripts.studies.running import final_reward, warm_reward
from testkit.runs import merged
from testkit.servers import KEY, running_server
from testkit.studies import Figures, Interval, Results, Table

SEEDS = range(1, 4)
_TRAINED_ON_REWARDS = {
    **{name: {"trainer": {"algorithm": {"preset": name, "advantage": None}}} for name in PRESETS},
    "dppo, maxrl": {},  # the recipe's own
    "dppo, maxrl, LoRA": {"trainer": {"lora": {"rank": 8}, "lr": 3e-3}},
    "dppo, maxrl, top-p": {  # evaluated on the whole vocabulary, as the others are
        "orchestrator": {"sampling": {"top_p": 0.8, "top_k": 20}, "eval": {"sampling": {"top_p": 1, "top_k": 1000}}}
    },
}
_DISTILLED = "distillation"
_TEACHER = {"sft": {"args": {"wander": False}}}  # it has learned the shortest ways


def run(results: Results) -> None:
    cut_game.run_arms(_TRAINED_ON_REWARDS, SEEDS, results)
    for seed in SEEDS:
        results.once(_DISTILLED, seed, cut_game.settings(_TEACHER), partial(_distil, seed))


def _distil(seed: int) -> Figures:
    """With no rewards at all."""
    settings = cut_game.settings({"trainer": {"algorithm": None}})
    teacher = cut_game.warm_model(cut_game.settings(_TEACHER), seed=100)
    [env], os.environ["TEACHER_KEY"] = settings["orchestrator"]["env"], KEY
    with running_server(teacher, teacher.parents[2] / "server", settings={"model.max_seq_len": 64}) as server:
        taught = env | {"score": False, "teacher": {"url": server.url, "api_key_env": "TEACHER_KEY"}}
        return cut_game.train(merged(settings, {"orchestrator": {"env": [taught], "eval": {"env": [env]}}}), seed)


def table(results: Results) -> Table:
    lines: Table = [["setting", "before", "after", "each seed", "seconds"]]
    for arm in (*_TRAINED_ON_REWARDS, _DISTILLED):
        if rows := results.of(arm):
            before, after = (list(map(reward, rows)) for reward in (warm_reward, final_reward))
            seconds, each = Interval.of([row["rl_seconds"] for row in rows]), ", ".join(f"{x:.2f}" for x in after)
            lines.append(
                [arm, f"{Interval.of(before).mean:.2f}", f"{Interval.of(after):.2f}", each, f"{seconds.mean:.0f}"]
            )
    return lines


def curves(results: Results) -> Curves:
    return cut_game.curves("FrozenLake under each preset", [*_TRAINED_ON_REWARDS, _DISTILLED], results)
