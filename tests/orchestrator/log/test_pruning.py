from contracts.config.keep import KeepConfig
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from orchestrator.log.pruning import expired_weights, prune


def test_weights_that_are_needed_outlast_the_newest_few():
    assert expired_weights([1, 2, 3, 4, 5], KeepConfig(weights=2), needed=lambda version: version == 2) == [1, 3]
    assert expired_weights([1, 2, 3], KeepConfig(weights="all"), needed=lambda version: False) == []


def test_batches_stay_while_a_replay_from_any_checkpoint_needs_them(tmp_path):
    folder = RunFolder(tmp_path)
    for step in range(1, 9):
        folder.batches.write_seal(Seal(step=step, chunks=0, groups=0))
    prune(folder, KeepConfig(batches=1), [])
    assert folder.batches.steps() == list(range(1, 9))
    for step in (4, 6):
        (folder.checkpoints / f"step_{step}").mkdir(parents=True)
    prune(folder, KeepConfig(batches=1), [])
    assert folder.batches.steps() == [4, 5, 6, 7, 8]
