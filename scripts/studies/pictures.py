"""SmolVLM learns to tell circles from polygons. With the pictures shuffled among the questions, it should not."""

import csv
import random
import tempfile
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from scripts.studies import running
from scripts.studies.running import Settings, final_reward, warm_reward
from testkit.runs import merged
from testkit.studies import Figures, Interval, Results, Table

SEEDS = range(1, 4)  # it was tuned on seed 0
ARMS = {"own pictures": False, "shuffled pictures": True}
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIDE = 256
_QUESTION = "Is the shape round? Answer yes or no."
_SETTINGS = {
    "max_steps": 20,
    "model": {"max_seq_len": 128, "image_options": {"do_image_splitting": False}},
    "orchestrator": {
        "batch_size": 64,
        "rollouts_per_example": 8,
        "max_staleness": 1,
        "sampling": {"max_tokens": 3},
        "eval": {"interval": 20, "rollouts_per_example": 4},
    },
    "trainer": {"lr": 1e-5, "warmup_steps": 3, "schedule": "constant"},
}


def _save_model(folder: Path) -> str:
    """With a processor for small pictures: at its own 512 pixels, the tower does over four times the work."""
    sizes = {key: {"longest_edge": _SIDE} for key in ("size", "max_image_size")}
    AutoProcessor.from_pretrained(_MODEL, image_seq_len=(_SIDE // 64) ** 2, **sizes).save_pretrained(folder)
    AutoModelForImageTextToText.from_pretrained(_MODEL).save_pretrained(folder)
    return str(folder)


def _picture(is_round: bool, rng: random.Random) -> Image.Image:
    """A circle or a polygon, of any colour, size and place."""
    picture, radius = Image.new("RGB", (_SIDE, _SIDE), "white"), rng.randint(48, 96)
    x, y = (rng.randint(radius, _SIDE - radius) for _ in range(2))
    sides, colour = 360 if is_round else rng.randint(3, 5), f"hsl({rng.randrange(360)}, 80%, 40%)"
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), sides, rng.uniform(0, 360), fill=colour)
    return picture


def _write_questions(path: Path, count: int, rng: random.Random, shuffled: bool = False) -> str:
    answers = ["yes", "no"] * (count // 2)
    files = [f"{path.stem}-{index}.png" for index in range(len(answers))]
    for name, answer in zip(files, answers, strict=True):
        _picture(answer == "yes", rng).save(path.with_name(name))
    if shuffled:
        rng.shuffle(files)
    with path.open("w", newline="") as file:
        rows = ((_QUESTION, *row) for row in zip(files, answers, strict=True))
        csv.writer(file).writerows([("question", "image", "answer"), *rows])
    return str(path)


def train(settings: Settings, seed: int, shuffled: bool) -> Figures:
    """The held-out pictures are never shuffled."""
    with tempfile.TemporaryDirectory() as folder:
        rng = random.Random(seed)
        held_out = _write_questions(Path(folder, "held_out.csv"), 60, rng)
        path = _write_questions(Path(folder, "train.csv"), 200, rng, shuffled)
        env = {"id": "qa", "args": {"path": path, "held_out_path": held_out, "image_column": "image"}}
        model = {"name": _save_model(Path(folder, "model"))}
        return running.train(merged(settings, {"model": model, "orchestrator": {"env": [env]}}), seed)


def run(results: Results) -> None:
    for seed in SEEDS:
        for arm, shuffled in ARMS.items():
            results.once(arm, seed, [_SETTINGS, _QUESTION, _SIDE], partial(train, _SETTINGS, seed, shuffled))


def table(results: Results) -> Table:
    lines: Table = [["trained with", "before", "after", "gain", "each seed's gain", "seconds"]]
    for arm in ARMS:
        if rows := results.of(arm):
            gains = [final_reward(row) - warm_reward(row) for row in rows]
            before, after = (f"{Interval.of(list(map(reward, rows))):.2f}" for reward in (warm_reward, final_reward))
            each, seconds = ", ".join(f"{gain:+.2f}" for gain in gains), Interval.of([row["seconds"] for row in rows])
            lines.append([arm, before, after, f"{Interval.of(gains):+.2f}", each, f"{seconds.mean:.0f}"])
    return lines
