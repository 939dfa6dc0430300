"""Train a tiny model with each preset, with LoRA and by distillation, each in a real `rl train` run.

    uv run scripts/check_algorithms.py [NAME ...]

The model has to repeat a letter. It fails if the held-out reward of any run rises by less than 0.2.
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from contracts.config.algorithm import PRESETS
from testkit.runs import rl, rl_lines, write_config
from testkit.servers import KEY, running_server
from testkit.tiny_model import LETTERS, build_tiny_model, half_sure_echo

NAMES = [*PRESETS, "lora", "distillation"]
STEPS = 20
LEAST_RISE = 0.2


def sure_echo(rng):
    letter = rng.choice(LETTERS)
    return [{"role": "user", "content": letter}], None, letter


def train(name: str, student: Path, folder: Path) -> tuple[float, float]:
    """The held-out reward before and after."""
    folder.mkdir()
    env = {"id": "testkit.envs.echo"}
    trainer = {"lr": 5e-4, "algorithm": {"preset": name if name in PRESETS else "dppo"}}
    orchestrator = {"batch_size": 64, "rollouts_per_example": 8, "env": [env]}
    orchestrator["eval"] = {"rollouts_per_example": 16, "env": [dict(env)]}
    with ExitStack() as stack:
        if name == "lora":
            trainer |= {"lora": {"rank": 8}, "lr": 1e-3}
        if name == "distillation":  # with no rewards at all
            teacher = build_tiny_model(folder / "teacher", seed=1, lesson=sure_echo, lesson_steps=100)
            server = stack.enter_context(running_server(teacher, teacher, settings={"model.max_seq_len": 512}))
            env |= {"score": False, "teacher": {"url": server.url, "api_key_env": "TEACHER_KEY"}}
        config = write_config(folder, student, max_steps=STEPS, trainer=trainer, orchestrator=orchestrator)
        rl("train", config, env={**os.environ, "TEACHER_KEY": KEY}, timeout=600)
    rewards = [reward for row in rl_lines("metrics", folder / "run") for reward in row.get("eval", {}).values()]
    return rewards[0], rewards[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"of {', '.join(NAMES)}; by default, all")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no {min(unknown)}. Choose from {', '.join(NAMES)}.")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    rises = []
    with tempfile.TemporaryDirectory() as scratch:
        student = build_tiny_model(Path(scratch, "student"), lesson=half_sure_echo, lesson_steps=100)
        for name in names:
            before, after = train(name, student, Path(scratch, name))
            print(f"{name:14} {before:.2f} -> {after:.2f}", flush=True)
            rises.append(after - before)
    return int(min(rises) < LEAST_RISE)


if __name__ == "__main__":
    sys.exit(main())
