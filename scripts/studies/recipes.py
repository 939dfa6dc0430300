"""Each recipe as a user runs it, and beside it a warm-up that goes on for as long as RL took."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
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
        row = results.once("recipe", seed, settings, lambda: _measure(path, seed))  # noqa: B023
        print(f"{name}, seed {seed}: {_warm(row):.3f} to {_end(row):.3f}", file=sys.stderr, flush=True)


def _measure(recipe: Path, seed: int) -> Figures:
    warm_steps = load_config(recipe).sft_steps
    with tempfile.TemporaryDirectory() as scratch:
        folder, longer = Path(scratch, "run"), Path(scratch, "longer")
        keys = [recipe, f"--seed={seed}", f"--inference.port={free_port()}", "--keep.checkpoints=all"]
        started = time.time()
        _rl("train", *keys, f"--output_dir={folder}")
        seconds, rows = time.time() - started, rl_lines("metrics", folder)
        ended = {row["step"]: row["time"] for row in rows if "time" in row}
        rl_s = ended[max(ended)] - ended[warm_steps]
        step_s = statistics.median(row["step_s"] for row in rows if row["step"] and row["phase"] == "sft")

        _rl("fork", folder, longer, "--step", warm_steps)
        shutil.rmtree(folder)
        more = warm_steps + round(rl_s / step_s)
        keys += [
            f"--output_dir={longer}",
            f"--max_steps={more}",
            f"--sft.steps={more}",
            f"--checkpoint.interval={more}",
        ]
        _rl("sft", *keys)
        evaluated = map(json.loads, _rl("eval", *keys, "--json").splitlines())
        return {
            "seconds": round(seconds),
            "rl_seconds": round(rl_s),
            "warm_steps": warm_steps,
            "curve": {str(row["step"]): _rounded(row["eval"]) for row in rows if "eval" in row},
            "more_warm_up": {"steps": more, "rewards": _rounded({each["env"]: each["reward"] for each in evaluated})},
        }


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
        "more warm-up instead": lambda row: statistics.fmean(row["more_warm_up"]["rewards"].values()),
    }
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
