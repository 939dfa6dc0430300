"""`rl rewind`, `rl fork`, and replays under changed settings."""

import shutil
from itertools import chain

import pytest

from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_rl.commands import fork, rewind
from testkit.messages import naming
from testkit.store.damage_search import damaged_files
from testkit.store.rehearsal import (
    EXAMPLES,
    Rehearsal,
    assert_ends_as,
    examples_by_step,
    rehearsal_config,
    weights_gap,
)

TEN_STEPS = {"max_steps": 10, "checkpoint": {"interval": 5}}


@pytest.fixture(scope="module")
def finished(micro_model, tmp_path_factory):
    return Rehearsal(rehearsal_config(tmp_path_factory.mktemp("ten") / "run", micro_model, **TEN_STEPS)).run().folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "run")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("step", [5, 7, 0])
def test_after_a_rewind_nothing_of_the_abandoned_versions_is_trained_on(finished, run, micro_model, calm, step):
    rewind.main([str(run), "--step", str(step)])
    assert max(row["step"] for row in RunFolder(run).metrics.merged()) == step
    again = Rehearsal(rehearsal_config(run, micro_model, **TEN_STEPS)).run()
    assert_ends_as(calm, again)
    assert list(again.batches) == list(range(step + 1, 11))
    groups = [group for groups in again.batches.values() for group in groups]
    assert {group.lineage for group in groups} == {again.folder.lineage} != {finished.lineage}
    assert min(group.version for group in groups) == step
    assert damaged_files(again.folder) == []


@pytest.mark.quick
def test_a_rewind_destroys_nothing(run):
    before = contents(run)
    rewind.rewind(run, 5)
    after = contents(run) | contents(run / "aside/1-rewind")
    assert {name: after[name] for name in before} == before


def test_a_checkpoint_is_enough_to_go_back_to(run, micro_model, calm):
    shutil.rmtree(run / "batches")
    with pytest.raises(ConfigError, match=naming("step 7", "missing", "0, 5, 10")):
        rewind.rewind(run, 7)
    rewind.rewind(run, 5)
    assert_ends_as(calm, Rehearsal(rehearsal_config(run, micro_model, **TEN_STEPS)).run())


@pytest.mark.quick
def test_a_rewind_that_cannot_be_made_changes_nothing(run, micro_model):
    for step in (-1, 11):
        with pytest.raises(ConfigError, match="Choose from 0 to 10"):
            rewind.rewind(run, step)
    with RunFolder(run).processes.hold("trainer"), pytest.raises(ConfigError, match=naming("in use", "trainer")):
        rewind.rewind(run, 5)
    assert not (run / "aside").exists()
    rewind.rewind(run, 5)
    with pytest.raises(ConfigError, match="set max_steps above 5"):
        RunFolder.claim(rehearsal_config(run, micro_model, max_steps=4))


@pytest.mark.parametrize(
    "later",
    [
        {"trainer": {"lr": 0.1, "beta1": 0.5, "weight_decay": 0.9}},
        {"trainer": {"algorithm": {"entropy_weight": 1.0, "reduction": "constant"}}},
    ],
)
def test_a_replay_uses_the_settings_that_each_step_was_trained_with(micro_model, tmp_path, later):
    def train(max_steps, **changes):
        config = rehearsal_config(tmp_path / "run", micro_model, max_steps=max_steps, keep={"weights": 9}, **changes)
        return Rehearsal(config).run().folder

    train(2, trainer={"schedule": "linear", "algorithm": {"kl_weight": 5.0}})
    folder = train(4, **later)
    published = shutil.move(folder.weights.folder(4), tmp_path / "published")
    shutil.rmtree(folder.checkpoints)
    train(5, trainer={"lr": 0.0})
    assert weights_gap(folder.weights.folder(4), published) == 0
    assert weights_gap(folder.weights.folder(5), published) == 0, "the new step takes the new rate"


def test_a_fork_goes_on_from_the_checkpoint_with_other_environments(run, micro_model, calm, tmp_path):
    before, new = contents(run), tmp_path / "new"
    fork.main([str(run), str(new), "--step", "5"])
    assert contents(run) == before
    shutil.rmtree(run)
    others = {"orchestrator": {"env": [{"id": "b"}], "max_epochs": 1}, "seed": 3, "keep": {"weights": "all"}}
    with pytest.raises(ConfigError, match="set max_steps above 5"):
        RunFolder.claim(rehearsal_config(new, micro_model, **others))
    with pytest.raises(ConfigError, match=r"model\.name was"):
        RunFolder.claim(rehearsal_config(new, "another", max_steps=99))
    forked = Rehearsal(rehearsal_config(new, micro_model, max_steps=99, **others)).run()
    assert weights_gap(forked.folder.weights.folder(5), calm.folder.weights.folder(5)) < 1e-6
    assert list(forked.batches) == list(range(6, 12))
    assert sorted(chain(*examples_by_step(forked.batches).values())) == [("b", each) for each in range(EXAMPLES)]
    assert [row["step"] for row in forked.folder.metrics.merged()] == list(range(5, 12))
    with pytest.raises(ConfigError, match=r"env\.b was removed"):
        RunFolder.claim(rehearsal_config(new, micro_model, max_steps=99, seed=3))


@pytest.mark.quick
def test_a_fork_that_cannot_be_made_leaves_nothing(run, tmp_path):
    new = tmp_path / "new"
    with pytest.raises(ConfigError, match="Choose from 5, 10"):
        fork.fork(run, new, 7)
    with pytest.raises(ConfigError, match="already exists"):
        fork.fork(run, run)
    (run / "checkpoints/step_10/trainer.json").write_text("")
    with pytest.raises(ConfigError, match=r"trainer\.json is damaged.*--step"):
        fork.fork(run, new)
    assert list(tmp_path.iterdir()) == [run]


def test_an_epoch_that_ended_with_a_batch_stays_ended_until_more_are_asked_for(micro_model, calm, tmp_path):
    def train(max_epochs):
        changes = {"max_steps": 10, "orchestrator": {"max_epochs": max_epochs}}
        return Rehearsal(rehearsal_config(tmp_path / "run", micro_model, **changes)).run()

    assert list(train(1).batches) == list(range(1, 7))
    again = train(1)
    assert (again.scored, again.folder.batches.newest(), again.folder.weights.newest()) == ([], 6, 6)
    assert_ends_as(calm, train(2))


def test_an_environment_that_is_added_gets_its_share(run, micro_model):
    more = {"max_steps": 14, "orchestrator": {"env": [{"id": "a"}, {"id": "b"}]}}
    steps = examples_by_step(Rehearsal(rehearsal_config(run, micro_model, **more)).run().batches)
    assert [sorted(env for env, _ in steps[step]) for step in range(11, 15)] == [["a", "b"]] * 4
