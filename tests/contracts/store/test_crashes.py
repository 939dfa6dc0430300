"""`scripts/check_crashes.py` recovers from every outcome; this takes a sample from all over the run."""

import pytest

from contracts.store import files
from testkit.store.crashes import Disk
from testkit.store.recovery import CrashTrial

SAMPLES = 24


@pytest.fixture(scope="module")
def trial(micro_model, tmp_path_factory):
    return CrashTrial(tmp_path_factory.mktemp("crashes"), micro_model)


def test_a_power_cut_loses_what_was_not_synced(tmp_path):
    with Disk(tmp_path).watching(lambda: None) as disk:
        files.commit_file(tmp_path / "careful", [b"data"])
        (tmp_path / "hasty").write_bytes(b"data")
        files.sync(tmp_path)
        (tmp_path / "careful").rename(tmp_path / "renamed")
    last = {each.point.partition(" after")[0]: each.contents for each in disk.crashes if "after rename" in each.point}
    assert last == {
        "kill": {"renamed": b"data", "hasty": b"data"},
        "power cut": {"careful": b"data", "hasty": b""},
        "torn": {"renamed": b"data", "hasty": b"da"},
    }


def test_every_writer_was_watched(trial):
    points = "".join(crash.point for crash in trial.disk.crashes)
    for name in ("journal", "batches", "weights", "checkpoints", "evals", "config", "aside", "rewind"):
        assert name in points


@pytest.mark.parametrize("sample", range(SAMPLES))
def test_the_run_recovers(trial, sample):
    crashes = trial.disk.crashes
    crash = crashes[len(crashes) * sample // SAMPLES]
    print(crash.point)
    trial.recover(crash)
