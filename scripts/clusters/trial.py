"""The run that the scripts stage: a tiny model learns to repeat a letter, on a trainer of two nodes."""

from pathlib import Path
from typing import Any

from contracts.config import load_config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_rl.data.completion import is_finished
from testkit.runs import merged, write_config
from testkit.tiny_model import build_tiny_model, half_sure_echo

STEPS = 20
_LEAST_GAIN = 0.3
_SETTINGS = {
    "max_steps": STEPS,
    "orchestrator": {"batch_size": 64, "rollouts_per_example": 8, "eval": {"rollouts_per_example": 8}},
    "trainer": {"nodes": 2},
    "checkpoint": {"interval": 5},
}


def prepare(scratch: Path, **changes: Any) -> Path:
    """Returns the config file."""
    model = build_tiny_model(scratch / "model", lesson=half_sure_echo, lesson_steps=100)
    return write_config(scratch, model, **merged(_SETTINGS, changes))


def require(holds: object, claim: str) -> None:
    if not holds:
        raise RunError(f"it is not true that {claim}")
    print(f"ok: {claim}", flush=True)


def check_result(config_file: Path) -> None:
    config = load_config(config_file)
    folder = RunFolder(config.output_dir)
    rows = folder.metrics.merged()
    require(is_finished(config, folder), f"step {STEPS} is published, checkpointed and evaluated")
    require(folder.batches.steps() == list(range(1, STEPS + 1)), "each step has one batch")
    require([row["step"] for row in rows] == list(range(STEPS + 1)), "each step has one line of metrics")
    (before,), (after,) = rows[0]["eval"].values(), rows[-1]["eval"].values()
    require(
        after - before >= _LEAST_GAIN, f"held-out reward rose by {_LEAST_GAIN} or more: {before:.2f} to {after:.2f}"
    )
