"""`rl` as a user runs it, on a config that a study has made."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from inflight_common.host.network import free_port
from scripts.benchmarks.launching import environment
from testkit import ROOT
from testkit.runs import command, merged
from testkit.studies import Figures

Settings = dict[str, Any]  # a config's tables


def recipe(name: str) -> Settings:
    return tomllib.loads((ROOT / "configs" / "recipes" / f"{name}.toml").read_text())


@contextmanager
def new_run(settings: Settings, seed: int) -> Iterator[Path]:
    """The config of a run in a temporary folder. The run folder is `run`, beside it."""
    with tempfile.TemporaryDirectory() as folder:
        own = {"seed": seed, "output_dir": f"{folder}/run", "inference": {"port": free_port()}}
        config = Path(folder, "config.toml")
        config.write_text(tomli_w.dumps(merged(settings, own)))
        yield config


def rl(*arguments: object) -> str:
    result = subprocess.run(command("rl", *arguments), env=environment(), capture_output=True, text=True, timeout=3600)
    if result.returncode:
        sys.exit(f"rl {arguments[0]} failed:\n{result.stderr}")
    return result.stdout


def metrics(config: Path) -> list[Figures]:
    return list(map(json.loads, rl("metrics", config.with_name("run")).splitlines()))


def evaluate(config: Path, *options: object) -> dict[str, float]:
    lines = map(json.loads, rl("eval", config, "--json", *options).splitlines())
    return _rounded({each["env"]: each["reward"] for each in lines})


def train(settings: Settings, seed: int) -> Figures:
    with new_run(settings, seed) as config:
        started = time.time()
        rl("train", config)
        seconds, rows = time.time() - started, metrics(config)
    warm, trained = ([row for row in rows if row["step"] and row["phase"] == phase] for phase in ("sft", "rl"))
    figures = {
        "seconds": round(seconds),
        "rl_seconds": round(trained[-1]["time"] - (warm[-1] if warm else trained[0])["time"]),
        "staleness": round(statistics.fmean(row["staleness"] for row in trained), 1),
        "warm_steps": len(warm),
        "curve": {str(row["step"]): _rounded(row["eval"]) for row in rows if "eval" in row},
    }
    if warm:
        figures["warm_step_seconds"] = round((warm[-1]["time"] - warm[0]["time"]) / (len(warm) - 1), 4)
    return figures


def warm_reward(row: Figures) -> float:
    return statistics.fmean(row["curve"][str(row["warm_steps"])].values())


def final_reward(row: Figures) -> float:
    return statistics.fmean(list(row["curve"].values())[-1].values())


def _rounded(rewards: dict[str, float]) -> dict[str, float]:
    return {env: round(reward, 4) for env, reward in rewards.items()}
