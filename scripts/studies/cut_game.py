"""The recipe `game`, cut to about a minute a run. All arms of a seed start from one warmed-up model."""

import atexit
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from contracts.store.folder import RunFolder
from scripts.studies import running
from scripts.studies.drawing import Curves, band
from scripts.studies.running import Settings
from testkit.runs import merged
from testkit.studies import Figures, Results

STEPS = 150
_CUT = {
    "max_steps": STEPS,
    "checkpoint": {"interval": STEPS},
    "orchestrator": {"sampling": {"max_tokens": 4}},  # a move and its end, short of any penalty for length
}

_warm_models: dict[str, Path] = {}
_warm_runs = ExitStack()
atexit.register(_warm_runs.close)


def settings(changes: Settings) -> Settings:
    return merged(merged(running.recipe("game"), _CUT), changes)


def warm_model(settings: Settings, seed: int) -> Path:
    """It is trained when it is first asked for, and lasts as long as this process."""
    steps = settings["sft"]["steps"]
    warm_up = {"model": settings["model"], "sft": settings["sft"], "max_steps": steps}
    if (key := json.dumps([warm_up, seed])) not in _warm_models:
        config = _warm_runs.enter_context(running.new_run(warm_up, seed))
        running.rl("sft", config)
        _warm_models[key] = RunFolder(config.with_name("run")).weights.folder(steps)
    return _warm_models[key]


def after_warm_up(settings: Settings, seed: int) -> Settings:
    return merged(settings, {"sft": None, "model": {"random": None, "name": str(warm_model(settings, seed))}})


def train(settings: Settings, seed: int) -> Figures:
    return running.train(after_warm_up(settings, seed), seed)


def run_arms(arms: dict[str, Settings], seeds: range, results: Results) -> None:
    """Seed by seed, so that a change in the machine's speed touches all arms alike."""
    for seed in seeds:
        for arm, changes in arms.items():
            results.once(arm, seed, settings(changes), partial(train, settings(changes), seed))


def curves(title: str, arms: list[str], results: Results) -> Curves:
    finished = {arm: rows for arm in arms if (rows := results.of(arm))}
    lines = {arm: band(rows, "frozen-lake") for arm, rows in finished.items()}
    return Curves(title, lines, min(map(len, finished.values())))
