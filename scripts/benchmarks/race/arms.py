"""Runs one arm of a race, and gives its held-out reward over time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from contracts.store import files
from inflight_common.host.torch_variables import torch_variables
from scripts.benchmarks.launching import Training, environment
from scripts.benchmarks.peers import trl_python
from testkit import ROOT
from testkit.race.judge import Judge
from testkit.race.standings import Curve
from testkit.race.task import MAX_TOKENS, MODEL, Race
from testkit.servers import KEY, start_server

Judging = tuple[Callable[[Any], float], float]  # a judge of models, and what it gives the base model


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
    with tempfile.TemporaryDirectory() as folder:
        with Training(Path(folder), config) as training:
            weights = [training.folder.weights.folder(step + 1) for step in range(race.steps)]
            seconds = [training.seconds_until(partial(files.appeared, path)) for path in weights]
        curve = judged(_judge(race.task, race.turns), seconds, weights, race.threshold)
    return curve.shown(f"ours with max_staleness {max_staleness}, seed {race.seed}")


def async_trl(race: Race, max_staleness: int, token_budget: int) -> Curve:
    """It generates on our embedded server, which is faster than vLLM on a CPU."""
    python, variables = trl_python()
    variables["INFLIGHT_API_KEY"] = KEY
    variables["GOMP_SPINCOUNT"] = torch_variables()["GOMP_SPINCOUNT"]  # its idle threads sleep, as ours do
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        with mock.patch.dict(os.environ, environment()):
            server = start_server(MODEL, folder, settings={"inference.cpu_threads": None})
        arguments = json.dumps(asdict(race)), folder, server.root, max_staleness, token_budget
        command = [python, "-m", "scripts.benchmarks.race.with_async_trl", *map(str, arguments)]
        try:
            subprocess.run(command, cwd=ROOT, env=variables, check=True, timeout=3600)
        finally:
            server.stop()
        weights = [Path(folder, str(step + 1)) for step in range(race.steps)]
        seconds = [(path / "written").stat().st_mtime - started for path in weights]
        for path in weights:
            AutoConfig.from_pretrained(MODEL).save_pretrained(path)
        curve = judged(_judge(race.task, race.turns), seconds, weights, race.threshold)
    return curve.shown(f"TRL's async trainer, seed {race.seed}")


def trl(race: Race) -> Curve:
    base_reward = _judge(race.task, race.turns)[1]
    curve = reported(trl_python(), "with_trl", json.dumps(asdict(race)), base_reward, race.threshold)
    return curve.shown(f"TRL, seed {race.seed}")


def reported(peer: tuple[Path, dict[str, str]], module: str, task: str, base_reward: float, threshold: float) -> Curve:
    """Of a peer that judges itself. It is stopped at the threshold."""
    (python, variables), curve = peer, Curve([0.0], [base_reward])
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), "-m", f"scripts.benchmarks.race.{module}", task, folder]
        started = time.time()
        with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE) as process:
            for point in map(json.loads, process.stdout or ()):
                curve.seconds.append(point["time"] - started)
                curve.rewards.append(point["reward"])
                if curve.has_reached(threshold):
                    process.kill()
                    break
            else:
                if process.wait():
                    sys.exit("TRL failed; its output is above.")
    return curve


def judged(judging: Judging, seconds: list[float], weights: list[Path], threshold: float) -> Curve:
    judge, base_reward = judging
    curve = Curve([0.0], [base_reward])
    for at, path in zip(seconds, weights, strict=True):
        curve.seconds.append(at)
        curve.rewards.append(judge(load(path)))
        if curve.has_reached(threshold):
            break
    return curve


@cache
def _judge(task: str, turns: int) -> Judging:
    judge = Judge(task, turns, AutoTokenizer.from_pretrained(MODEL))
    return judge, judge(load(MODEL))


def load(name: str | Path) -> Any:
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
