"""Each recipe as a user runs it, and beside it a warm-up that goes on for as long as RL took."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from contracts.config import load_config
from inflight_common.host.network import free_port
from scripts.benchmarks.launching import environment
from scripts.studies.drawing import Curves
from testkit.runs import command, rl_lines
from testkit.studies import Figures, Interval, Results


class Recipe(NamedTuple):
    title: str
    seeds: range  # none of which it was tuned on
    target: str
    is_met: Callable[[float, float], bool]  # by the held-out reward after the warm-up, and at the end


RECIPES = {
    "game": Recipe(
        "FrozenLake on unseen maps, by a model that starts from nothing",
        range(5),
        "70% of the gap to 1 closed",
        lambda warm, end: end - warm >= 0.7 * (1 - warm),
    ),
    "reasoning": Recipe(
        "Three reasoning-gym tasks at once, by a model that starts from nothing",
        range(5),
        "0.3 added to at least 0.2",
        lambda warm, end: warm >= 0.2 and end - warm >= 0.3,
    ),
}


def run(name: str, results: Results) -> None:
    path = Path("configs", "recipes", f"{name}.toml")
    settings = tomllib.loads(path.read_text())
    for seed in RECIPES[name].seeds:
        row = results.once("recipe", seed, settings, partial(_train, path, seed))
        print(f"{name}, seed {seed}: {_warm(row):.3f} to {_end(row):.3f}", file=sys.stderr, flush=True)
    for row in results.of("recipe"):
        steps = row["warm_steps"] + round(row["rl_seconds"] / row["warm_step_seconds"])
        results.once("more warm-up", row["seed"], settings, partial(_warm_up, path, row["seed"], steps))


def _train(recipe: Path, seed: int) -> Figures:
    warm_steps = load_config(recipe).sft_steps
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        _rl("train", *_keys(recipe, seed, folder))
        seconds, rows = time.time() - started, rl_lines("metrics", folder)
    ended = {row["step"]: row["time"] for row in rows if "time" in row}
    return {
        "seconds": round(seconds),
        "rl_seconds": round(ended[max(ended)] - ended[warm_steps]),
        "warm_steps": warm_steps,
        "warm_step_seconds": round(statistics.median(ended[s + 1] - ended[s] for s in range(1, warm_steps)), 4),
        "curve": {str(row["step"]): _rounded(row["eval"]) for row in rows if "eval" in row},
    }


def _warm_up(recipe: Path, seed: int, steps: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        keys = [*_keys(recipe, seed, folder), f"--max_steps={steps}", f"--sft.steps={steps}"]
        _rl("sft", *keys)
        evaluated = map(json.loads, _rl("eval", *keys, "--json").splitlines())
        return {"steps": steps, "rewards": _rounded({each["env"]: each["reward"] for each in evaluated})}


def _keys(recipe: Path, seed: int, folder: str) -> list[object]:
    return [recipe, f"--seed={seed}", f"--output_dir={folder}", f"--inference.port={free_port()}"]


def _rl(*arguments: object) -> str:
    result = subprocess.run(command("rl", *arguments), env=environment(), capture_output=True, text=True, timeout=3600)
    if result.returncode:
        sys.exit(f"rl {arguments[0]} failed:\n{result.stderr}")
    return result.stdout


def table(name: str, results: Results) -> str:
    recipe, rows = RECIPES[name], results.of("recipe")
    columns = {
        "after the warm-up": _warm,
        "after RL": _end,
        "gain": lambda row: _end(row) - _warm(row),
    }
    longer = {row["seed"]: statistics.fmean(row["rewards"].values()) for row in results.of("more warm-up")}
    if len(longer) == len(rows):
        columns["more warm-up instead"] = lambda row: longer[row["seed"]]
    lines = [["seed", *columns, "seconds", recipe.target], ["---", *["--:"] * (len(columns) + 1), "---"]]
    for row in rows:
        met = "yes" if recipe.is_met(_warm(row), _end(row)) else "no"
        lines.append([row["seed"], *(f"{column(row):.2f}" for column in columns.values()), row["seconds"], met])
    means = (f"{Interval.of(list(map(column, rows))):.2f}" for column in columns.values())
    lines.append(["mean", *means, round(statistics.fmean(row["seconds"] for row in rows)), ""])
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def curves(results: Results) -> Curves:
    rows = results.of("recipe")
    steps = rows[0]["curve"]
    lines = {
        env: {int(step): Interval.of([row["curve"][step][env] for row in rows]) for step in steps} for env in steps["0"]
    }
    return Curves(lines, rows[0]["warm_steps"], len(rows))


def _warm(row: Figures) -> float:
    return statistics.fmean(row["curve"][str(row["warm_steps"])].values())


def _end(row: Figures) -> float:
    return statistics.fmean(list(row["curve"].values())[-1].values())


def _rounded(rewards: dict[str, float]) -> dict[str, float]:
    return {env: round(reward, 4) for env, reward in rewards.items()}
