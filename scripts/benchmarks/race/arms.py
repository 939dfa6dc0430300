"""Runs one arm of a race, and gives its held-out reward over time."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from contracts.store import files
from scripts.benchmarks.launching import Training
from scripts.benchmarks.peers import trl_python
from testkit import ROOT
from testkit.race.judge import Judge
from testkit.race.standings import Curve
from testkit.race.task import MAX_TOKENS, MODEL, Race


def config_for(race: Race, max_staleness: int) -> dict[str, Any]:
    orchestrator = {
        "batch_size": race.batch_size,
        "rollouts_per_example": race.group_size,
        "max_staleness": max_staleness,
        "max_inflight_rollouts": race.batch_size * (max_staleness + 1),
        "sampling": {"max_tokens": MAX_TOKENS},
        "env": [{"id": "testkit.race.task", "args": asdict(race)}],
    }
    return {
        "max_steps": race.steps,
        "seed": race.seed,
        "model": {"name": MODEL, "max_seq_len": 256},
        "orchestrator": orchestrator,
        "trainer": {"lr": race.lr},
        "checkpoint": {"interval": race.steps},
    }


def ours(race: Race, max_staleness: int) -> Curve:
    """A step counts once its weights are on disk. They are judged after the run."""
    config = {**config_for(race, max_staleness), "keep": {"weights": "all"}}
    (judge, base_reward), seconds = _judge(race.task, race.turns), [0.0]
    with tempfile.TemporaryDirectory() as folder:
        with Training(Path(folder), config) as training:
            weights = [training.folder.weights.folder(step + 1) for step in range(race.steps)]
            seconds += [training.seconds_until(partial(files.appeared, path)) for path in weights]
        rewards = [base_reward, *(judge(_load(path)) for path in weights)]
    return Curve(seconds, rewards).shown(f"ours with max_staleness {max_staleness}, seed {race.seed}")


def trl(race: Race, stop_at_threshold: bool = False) -> Curve:
    python, variables = trl_python()
    curve = Curve([0.0], [_judge(race.task, race.turns)[1]])
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), "-m", "scripts.benchmarks.race.with_trl", json.dumps(asdict(race)), folder]
        started = time.time()
        with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE) as process:
            for point in map(json.loads, process.stdout or ()):
                curve.seconds.append(point["time"] - started)
                curve.rewards.append(point["reward"])
                if stop_at_threshold and len(curve.rewards) > 2 and max(curve.rewards) >= race.threshold:
                    process.kill()
                    break
            else:
                if process.wait():
                    sys.exit("TRL failed; its output is above.")
    return curve.shown(f"TRL, seed {race.seed}")


@cache
def _judge(task: str, turns: int) -> tuple[Judge, float]:
    """With what it gives the base model."""
    judge = Judge(task, turns, AutoTokenizer.from_pretrained(MODEL))
    return judge, judge(_load(MODEL))


def _load(name: str | Path) -> Any:
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
