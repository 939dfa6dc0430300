"""The real trainer and the real scheduler agree on the last step, whatever `max_epochs` was before."""

import shutil
from collections import Counter

import msgspec

from contracts.store import checked_json
from inflight_rl.data.completion import trainer_has_work
from testkit.store.rehearsal import EXAMPLES, Rehearsal, rehearsal_config, restored
from trainer.saving.replay import Replay
from trainer.world import World


def test_max_epochs_may_be_raised_and_lowered_and_an_environment_added(tmp_path, micro_model):
    def configured(max_epochs, max_steps=None, envs="a"):
        keys = {"batch_size": 12, "max_epochs": max_epochs, "env": [{"id": name} for name in envs]}
        return rehearsal_config(tmp_path, micro_model, max_steps=max_steps, stall_timeout_s=20, orchestrator=keys)

    def train(*settings):
        folder = Rehearsal(config := configured(*settings)).run().folder
        assert not trainer_has_work(config, folder)
        return folder

    assert train(1).weights.newest() == 2
    folder = train(2)
    shutil.rmtree(folder.checkpoints)  # so the trainer passes the first end again
    assert train(1).weights.newest() == 4

    added = configured(1, envs="ab")
    restored(added, folder)
    assert trainer_has_work(added, folder)
    train(1, None, "ab")
    groups = [group for step in folder.batches.steps() for group in folder.batches.summaries(step)]
    assert Counter(group.env for group in groups) == {"a": 2 * EXAMPLES, "b": EXAMPLES}

    shutil.rmtree(folder.weights.folder(6))
    assert trainer_has_work(added, folder)


def test_a_replay_takes_what_a_preset_meant_at_the_time(tmp_path, micro_model):
    config = rehearsal_config(tmp_path, micro_model, max_steps=1, trainer={"algorithm": {"preset": "grpo"}})
    folder = Rehearsal(config).run().folder
    for number, start in enumerate(folder.starts.all(), 1):
        resolved = msgspec.to_builtins(start.resolved)
        resolved["trainer"]["algorithm"]["clip_high"] = 0.7
        document = checked_json.document(msgspec.structs.replace(start, resolved=resolved))
        (folder.starts.path / f"{number}.json").write_bytes(document)
    past = Replay(config, folder, World())
    assert [past.config_of(step).trainer.algorithm.clip_high for step in (1, 2)] == [0.7, 0.2]
