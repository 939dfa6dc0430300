"""What a policy learns when its timeouts are resampled, and when they are penalized, in real `rl train` runs.

    uv run scripts/measure_timeouts.py [--folder DIR]

A tiny model has to repeat a letter, and at first gives a reply that runs into a timeout about a third of the time. On
the letters of "mixed" it also gives wrong replies that end. On those of "hidden", running long is its only mistake.
It prints means over 5 seeds with 95% intervals. Runs that the folder holds already are not repeated.

It exits with 0 if "penalize" deserves to be the default: on "hidden" the interval shows that it leaves at least 5
points fewer held-out timeouts, and on neither task does the interval show a lower held-out reward.
"""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from inflight_rl import Run
from testkit.runs import rl, write_config
from testkit.tiny_model import LETTERS, build_tiny_model

RULES = ("resample", "penalize")
TASKS = {"mixed": {"letters": "ab", "endless": "x"}, "hidden": {"letters": "cd", "endless": "y"}}
STEPS = 20
SEEDS, T_QUANTILE = 5, 2.776  # Student's t at 97.5%, with 4 degrees of freedom
LEAST_GAIN = 0.05
TIMEOUTS, REWARD = "held-out timeouts after", "held-out reward after, timeouts as 0"


def dawdling_echo(rng):
    letter = rng.choice(LETTERS)
    replies = [letter, "z", "x"] if letter in TASKS["mixed"]["letters"] else [letter, letter, "y"]
    return [{"role": "user", "content": letter}], None, rng.choice(replies)


def train(model: Path, folder: Path, rule: str, seed: int) -> dict[tuple[str, str], float]:
    """Each task's figures."""
    folder.mkdir(exist_ok=True)
    envs = [{"id": "testkit.envs.dawdler", "name": name, "args": args} for name, args in TASKS.items()]
    orchestrator = {"batch_size": 64, "rollouts_per_example": 8, "env": [{**env, "on_timeout": rule} for env in envs]}
    orchestrator["eval"] = {"rollouts_per_example": 32}
    config = write_config(folder, model, seed=seed, max_steps=STEPS, trainer={"lr": 5e-4}, orchestrator=orchestrator)
    if not ((folder / "run").exists() and STEPS in Run(folder / "run").evals):
        rl("train", config, timeout=600)
    rows, figures = Run(folder / "run").metrics, {}
    for task in TASKS:
        before, after = (rows[step]["eval_env"][task] for step in (0, STEPS))
        figures[task, "held-out timeouts before"] = before["left_out_share"]
        figures[task, TIMEOUTS] = after["left_out_share"]
        figures[task, REWARD] = after["reward_floor"] or 0.0
        figures[task, "training reward, last 5 steps"] = fmean(row["env"][task]["reward"] for row in rows[-5:])
    return figures


def interval(values: list[float]) -> tuple[float, float]:
    """The mean, and how far its interval reaches to either side."""
    return fmean(values), T_QUANTILE * stdev(values) / math.sqrt(len(values))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        if not (model := folder / "model").exists():
            build_tiny_model(model, lesson=dawdling_echo, lesson_steps=150)
        seeds = [{rule: train(model, folder / f"{rule}-{seed}", rule, seed) for rule in RULES} for seed in range(SEEDS)]
    print(f"{'':46}", *(f"{name:>15}" for name in (*RULES, "difference")))
    at_most = {}  # the upper ends of the differences' intervals
    for key in seeds[0][RULES[0]]:
        columns = [[runs[rule][key] for runs in seeds] for rule in RULES]
        columns.append([second - first for first, second in zip(*columns, strict=True)])
        print(f"{': '.join(key):46}", *("{:7.3f} ± {:.3f}".format(*interval(column)) for column in columns))
        at_most[key] = sum(interval(columns[-1]))
    better = at_most["hidden", TIMEOUTS] <= -LEAST_GAIN and all(at_most[task, REWARD] >= 0 for task in TASKS)
    print(f'"penalize" {"meets" if better else "misses"} the threshold.')
    return 0 if better else 1


if __name__ == "__main__":
    sys.exit(main())
