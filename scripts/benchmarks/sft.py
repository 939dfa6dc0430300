"""`rl sft` beside TRL's SFTTrainer. The rows have one length and share only their template, which suits TRL best."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from contracts.config.model import RandomModelConfig
from scripts.benchmarks.launching import Training
from scripts.benchmarks.peers import trl_python
from testkit import ROOT
from testkit.figure import Figure
from testkit.race.task import MODEL

REPEATS = 3
LR = 1e-5
_DIGITS = 48  # in a prompt, and in a completion. Both tokenizers give each a token


class Timing(NamedTuple):
    step_s: float  # after the first
    command_s: float  # with start-up, and saving the model


def run() -> list[Figure]:
    (small := RandomModelConfig().model).write()
    workloads = {"SmolLM2-135M": (MODEL, 4, 5), "a small model": (str(small.folder), 16, 60)}
    figures = []
    for name, (model, batch_size, steps) in workloads.items():
        pairs = []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as scratch:
                rows = _write_rows(Path(scratch), batch_size * steps)
                pairs.append([arm(model, rows, batch_size, steps) for arm in (_ours, _trl)])
            print(f"{name}: ours {pairs[-1][0]}, TRL {pairs[-1][1]}", file=sys.stderr, flush=True)
        for index, what in enumerate(("a step", "the whole command")):
            ours, theirs = ([timing[index] for timing in side] for side in zip(*pairs, strict=True))
            details = {"our_s": round(statistics.median(ours), 3), "peer_s": round(statistics.median(theirs), 3)}
            ratios = [peer / own for own, peer in zip(ours, theirs, strict=True)]
            figures.append(Figure(f"sft: {what} on {name}, faster than TRL", ratios, 1.0, details=details))
    return figures


def _write_rows(folder: Path, count: int) -> Path:
    rng, path = random.Random(0), folder / "rows.jsonl"

    def turn(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": "".join(rng.choices("0123456789", k=_DIGITS))}]

    rows = ({"prompt": turn("user"), "completion": turn("assistant")} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _ours(model: str, rows: Path, batch_size: int, steps: int) -> Timing:
    config = {
        "max_steps": steps,
        "model": {"name": model},
        "sft": {"path": str(rows), "batch_size": batch_size, "lr": LR, "held_out": 0},
        "checkpoint": {"interval": steps},
    }
    with Training(rows.parent, config, "sft") as training:
        command_s = training.finish()
        first, *_, last = training.folder.metrics.merged()
    return Timing((last["time"] - first["time"]) / (steps - 1), command_s)


def _trl(model: str, rows: Path, batch_size: int, steps: int) -> Timing:
    python, variables = trl_python()
    command = [python, "-m", "scripts.benchmarks.race.sft_with_trl", model, rows, str(batch_size), str(steps), str(LR)]
    started = time.time()
    first, *_, last = map(float, subprocess.check_output(command, cwd=ROOT, env=variables).split())
    return Timing((last - first) / (steps - 1), time.time() - started)
