import pytest

from contracts.config import Config
from contracts.store import checksums
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from inflight_rl.data.completion import is_finished

pytestmark = pytest.mark.quick


def finished(path, *, max_steps=5, max_epochs=None, published=5, checkpointed=5, evaluated=5, seal=None, damaged=None):
    orchestrator = {"max_epochs": max_epochs, "eval": None if evaluated is None else {}}
    values = {"output_dir": path, "max_steps": max_steps, "model": {"name": "m"}, "orchestrator": orchestrator}
    folder = RunFolder(path)
    for name, whole in {"weights": folder.weights.folder(published), "state": folder.checkpoint(checkpointed)}.items():
        whole.mkdir(parents=True)
        (whole / "tensors").write_text("whole")
        checksums.record(whole)
        if name == damaged:
            (whole / "tensors").write_text("torn!")
    if evaluated is not None:
        folder.metrics.append("eval", evaluated, {})
    if seal:
        folder.batches.write_seal(seal)
    return is_finished(Config.model_validate(values), folder)


def last_seal(step, chunks=1):
    return Seal(step=step, chunks=chunks, groups=chunks, ends_epochs=2)


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"evaluated": None},
        {"max_steps": 3},
        {"max_steps": None, "max_epochs": 2, "seal": last_seal(5)},
        {"max_steps": 9, "max_epochs": 2, "seal": last_seal(6, chunks=0)},
    ],
)
def test_nothing_is_left_to_do(tmp_path, state):
    assert finished(tmp_path, **state)


@pytest.mark.parametrize(
    "state",
    [
        {"max_steps": 6},
        {"max_steps": None},
        {"checkpointed": 4},
        {"evaluated": 4},
        {"damaged": "weights"},
        {"damaged": "state"},
        {"max_steps": None, "max_epochs": 2, "seal": last_seal(6)},
        {"max_steps": None, "max_epochs": 3, "seal": last_seal(5)},
        {"max_steps": None, "max_epochs": None, "seal": last_seal(5)},
    ],
)
def test_something_is_left_to_do(tmp_path, state):
    assert not finished(tmp_path, **state)
