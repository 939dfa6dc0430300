"""The arms of the race on the reasoning recipe. Both start from the same warmed-up model, off the clock."""

import json
import tempfile
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from transformers import AutoTokenizer

from contracts.store import files
from scripts.benchmarks.launching import Training
from scripts.benchmarks.peers import trl_python
from scripts.benchmarks.race import arms
from scripts.studies import cut_game, running
from scripts.studies.running import Settings
from testkit import ROOT
from testkit.race.puzzles import JUDGED_EVERY, PuzzleJudge, puzzles_of
from testkit.race.standings import Curve
from testkit.race.task import Race
from testkit.runs import merged


def ours(race: Race) -> Curve:
    settings = _settings(race)
    judge, base_reward = _judge(settings["model"]["name"])
    curve = Curve([0.0], [base_reward])
    with tempfile.TemporaryDirectory() as folder, Training(Path(folder), settings) as training:
        for step in range(JUDGED_EVERY, race.steps + 1, JUDGED_EVERY):
            weights = training.folder.weights.folder(step)
            curve.seconds.append(training.seconds_until(partial(files.appeared, weights)))
            with training.paused():
                curve.rewards.append(judge(arms.load(weights)))
            if curve.has_reached(race.threshold):
                break
    return curve.shown(f"ours, seed {race.seed}")


def trl(race: Race) -> Curve:
    settings = _settings(race)
    python, variables = trl_python(f"reasoning-gym=={version('reasoning-gym')}")
    peer = python, variables | {"PYTHONPATH": str(ROOT / "envs")}
    base_reward = _judge(settings["model"]["name"])[1]
    curve = arms.reported(peer, "recipe_with_trl", json.dumps(settings), base_reward, race.threshold)
    return curve.shown(f"TRL, seed {race.seed}")


def _settings(race: Race) -> Settings:
    changes = {
        "seed": race.seed,
        "max_steps": race.steps,
        "orchestrator": {"eval": None},
        "trainer": {"lr": race.lr, "schedule": "constant"},
        "checkpoint": {"interval": race.steps},
        "keep": {"checkpoint_every": None, "weights": "all"},
    }
    return merged(cut_game.after_warm_up(running.recipe("reasoning"), race.seed), changes)


@cache
def _judge(model: str) -> arms.Judging:
    orchestrator = running.recipe("reasoning")["orchestrator"]
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    judge = PuzzleJudge(list(map(puzzles_of, orchestrator["env"])), tokenizer, orchestrator["sampling"]["max_tokens"])
    return judge, judge(arms.load(model))
