"""A damaged file of any kind is named and kept, and the run ends as if nothing had happened."""

import shutil
import threading

import pytest

from contracts.store import files
from contracts.store.batches import Batches
from contracts.store.folder import RunFolder
from inflight_common.errors import CrashError, DamagedFileError, RunError
from testkit.messages import naming
from testkit.store.damage_search import damaged_files
from testkit.store.rehearsal import Rehearsal, assert_ends_as, identity, rehearsal_config


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path, share=0.5):
    data = bytearray(path.read_bytes())
    data[int((len(data) - 1) * share)] ^= 0x80
    path.write_bytes(data)


def delete(path):
    path.unlink()


class StopError(Exception):
    pass


@pytest.fixture(scope="module")
def stopped(micro_model, tmp_path_factory):
    """Trained to step 5 and checkpointed at 2 and 4. Step 6 has one chunk, and a group of step 7 is scored."""
    run = tmp_path_factory.mktemp("stopped") / "run"
    Rehearsal(rehearsal_config(run, micro_model, keep={"checkpoints": 3})).run()
    shutil.rmtree(run / "checkpoints/step_5")

    def stop(folder):
        if len(further.scored) == 2:
            raise StopError

    further = Rehearsal(rehearsal_config(run, micro_model, max_steps=7), lambda ids: ids[::2], stop)
    with pytest.raises(StopError):
        further.orchestrate(further.folder)
    assert (further.folder.batches.newest(), further.folder.batches.chunks(6)) == (5, [0])
    return further


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped.folder.path, tmp_path / "run")


def test_the_surplus_of_a_stopped_run_is_trained(stopped, run, micro_model, calm):
    resumed = Rehearsal(rehearsal_config(run, micro_model, max_steps=7)).run()
    assert_ends_as(calm, resumed)
    assert set(stopped.scored) < {identity(group) for groups in resumed.batches.values() for group in groups}
    assert len(resumed.scored) == 2
    assert not resumed.folder.quarantine.exists()


@pytest.mark.parametrize(
    ("pattern", "damage", "rewound_to"),
    [
        ("checkpoints/step_4/shard_0.safetensors", flip, None),
        ("checkpoints/step_4/trainer.json", cut, None),
        ("checkpoints/step_4/checksums.json", delete, None),
        ("checkpoints/step_*/shard_0.safetensors", cut, None),
        ("weights/step_5/model.safetensors", flip, None),
        ("weights/step_5/inflight.json", cut, None),
        ("weights/step_*/config.json", delete, None),
        ("batches/step_5/chunk_0.bin", flip, 4),
        ("batches/step_5/chunk_0.bin", delete, 4),
        ("batches/step_5/seal.json", cut, 4),
        ("batches/step_6/chunk_0.bin", cut, None),
        ("journal/*.bin", cut, None),
        ("journal/*.bin", lambda path: flip(path, 1), None),
        ("journal/*.bin", lambda path: flip(path, 0), None),
        ("run.json", flip, None),
        ("key", cut, None),
        ("config/2.json", cut, None),
        ("config/*.json", flip, None),
    ],
)
def test_the_run_falls_back(run, micro_model, calm, logged, pattern, damage, rewound_to):
    lineage, paths = RunFolder(run).lineage, sorted(run.glob(pattern))
    for path in paths:
        damage(path)
    kept = {path: path.read_bytes() for path in paths if path.exists()}
    resumed = Rehearsal(rehearsal_config(run, micro_model, max_steps=7)).run()
    folder = resumed.folder
    assert_ends_as(calm, resumed)
    assert str(paths[-1]) in "".join(logged)
    for path, content in kept.items():
        assert [each.read_bytes() for each in folder.quarantine.glob(f"*/{path.relative_to(run)}")] == [content]
    first, *later = folder.lineages.all()
    assert (first.name, [each.step for each in later]) == (lineage, [rewound_to] if rewound_to else [])
    assert damaged_files(folder) == []


@pytest.mark.parametrize("lost", ["journal", "batches/step_5/seal.json"])
def test_weights_that_are_ahead_of_the_position_in_the_data(run, micro_model, calm, logged, lost):
    shutil.rmtree(run / lost) if lost == "journal" else delete(run / lost)
    resumed = Rehearsal(rehearsal_config(run, micro_model, max_steps=7)).run()
    assert_ends_as(calm, resumed)
    assert f"{run / lost} is missing" in "".join(logged)


def test_weights_that_are_ahead_of_every_checkpoint_are_not_published_twice(run, micro_model, calm):
    published = (run / "weights/step_5/inflight.json").stat().st_ino
    shutil.rmtree(run / "checkpoints")
    resumed = Rehearsal(rehearsal_config(run, micro_model, max_steps=6)).run()
    assert_ends_as(calm, resumed)
    assert (run / "weights/step_5/inflight.json").stat().st_ino == published


def in_mid_run(run, model, fault):
    """`fault` strikes once both parts are up, and step 6 is still unsealed."""

    def strike(folder):
        if rehearsal.trainer_is_ready.is_set() and not struck:
            struck.append(True)
            fault(folder)

    struck, config = [], rehearsal_config(run, model, max_steps=7)
    rehearsal = Rehearsal(config, lambda ids: ids[:1] if rehearsal.restarts else [], strike)
    return rehearsal.run()


def test_a_chunk_that_is_damaged_in_mid_run(run, micro_model, calm, logged):
    resumed = in_mid_run(run, micro_model, lambda folder: files.commit_file(run / "batches/step_6/chunk_1.bin", [b"?"]))
    assert_ends_as(calm, resumed)
    assert "step_6/chunk_1.bin is damaged" in "".join(logged)
    assert [each.step for each in resumed.folder.lineages.all()] == [0, 5]


def test_weights_that_are_damaged_in_mid_run_are_published_again(run, micro_model, calm):
    def spoil(folder):
        flip(folder.weights.folder(5) / "model.safetensors")
        folder.weights.check(5)  # as after a server has failed to load them

    resumed = in_mid_run(run, micro_model, spoil)
    assert_ends_as(calm, resumed)
    assert (resumed.restarts, len(resumed.folder.lineages.all())) == (2, 1)


def test_chunks_that_are_withdrawn_after_the_trainer_has_read_them_leave_no_trace(run, micro_model, calm, monkeypatch):
    def read_chunk(batches, step, index, real=Batches.read_chunk):
        yield from real(batches, step, index)
        if step == 6:
            has_read.set()

    def lose_the_journal(folder):
        assert has_read.wait(60)
        shutil.rmtree(folder.journal)
        raise CrashError("killed")

    has_read = threading.Event()
    monkeypatch.setattr(Batches, "read_chunk", read_chunk)
    resumed = in_mid_run(run, micro_model, lose_the_journal)
    assert_ends_as(calm, resumed)
    assert resumed.restarts == 2


def test_what_cannot_be_mended_is_named_with_a_way_out(run, micro_model):
    flip(run / "batches/step_5/chunk_0.bin")
    for folder in ("batches", "checkpoints"):
        cut(run / folder / "step_4/position.bin")
    with pytest.raises(DamagedFileError, match=r"step_5/chunk_0\.bin is damaged.*position\.bin is damaged.*rl rewind"):
        RunFolder.claim(rehearsal_config(run, micro_model))
    assert not (run / "aside").exists()


def test_a_checkpoint_of_another_model_is_refused_and_left_alone(run, tiny_model):
    with pytest.raises(RunError, match=naming("step_4", "another model")):
        Rehearsal(rehearsal_config(run, tiny_model)).train(RunFolder(run))
    assert not (run / "aside").exists()
