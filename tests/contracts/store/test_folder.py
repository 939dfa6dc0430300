"""Whose a folder is, and what a resume may change."""

import json
import re

import pytest

from contracts.config import Config
from contracts.config.changes import changed_keys
from contracts.store.edits import edits
from contracts.store.folder import RunFolder
from contracts.store.starts import LoadedEnv
from inflight_common.errors import ConfigError
from testkit.messages import naming
from testkit.runs import merged

pytestmark = pytest.mark.quick

A = {"id": "a", "args": {"n": 1}}


def config(path, **changes):
    base = {"output_dir": path, "model": {"name": "m"}, "orchestrator": {"env": [A]}}
    return Config.model_validate(merged(base, changes))


@pytest.fixture
def started(tmp_path):
    folder = RunFolder.claim(config(tmp_path))
    folder.record_config(config(tmp_path))
    folder.weights.folder(1).mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"seed": 1}, "seed .*0 .*1.*rl fork"),
        ({"model": {"name": "other"}}, "model.name"),
        ({"orchestrator": {"batch_size": 32}}, "batch_size .*64 .*32"),
        ({"orchestrator": {"batch_tokens": 999}}, "batch_tokens"),
        ({"orchestrator": {"rollouts_per_example": 4}}, "rollouts_per_example"),
        ({"orchestrator": {"max_staleness": 0}}, "max_staleness"),
        ({"orchestrator": {"env": [{**A, "args": {"n": 2}}]}}, "env.a.args.n .*1 .*2"),
        ({"orchestrator": {"env": [{**A, "args": {"n": 1, "m": 2}}]}}, "env.a.args.m was null"),
        ({"orchestrator": {"env": [{**A, "rollouts_per_example": 4}]}}, "env.a.rollouts_per_example"),
        ({"orchestrator": {"env": [{**A, "id": "b", "name": "a"}]}}, "env.a.id"),
        ({"orchestrator": {"env": [{"id": "b"}]}}, "env.a was removed"),
        ({"trainer": {"lora": {"rank": 4}}}, "trainer.lora was added"),
    ],
)
def test_another_runs_folder_is_refused(started, changes, named):
    with pytest.raises(ConfigError, match=f"another run.*{named}"):
        RunFolder.claim(config(started.path, **changes))
    with pytest.raises(ConfigError, match=f"another run.*{named}"):
        RunFolder.check(config(started.path, **changes))
    assert started.saved_config() == config(started.path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"max_steps": 9}, "max_steps .*null .*9"),
        ({"inference": {"urls": ["http://127.0.0.1:1/v1"]}}, "inference.urls was changed"),
        ({"trainer": {"ranks": 2}}, "trainer.ranks .*1 .*2"),
        ({"trainer": {"lr": 0.1}}, "trainer.lr .*1e-06 .*0.1"),
        ({"orchestrator": {"env": [{"id": "b"}, A]}}, "orchestrator.env.b was added"),
        ({"orchestrator": {"env": [{**A, "weight": 3}]}}, "orchestrator.env.a.weight"),
        ({"orchestrator": {"eval": {"interval": 2}}}, "orchestrator.eval was added"),
        ({"keep": {"weights": 5}}, "keep.weights"),
        ({"model": {"chat_template": "own.jinja"}}, "model.chat_template"),
    ],
)
def test_a_harmless_change_is_taken_logged_and_recorded(started, logged, changes, named):
    changed = config(started.path, **changes)
    folder = RunFolder.claim(changed)
    folder.record_config(changed, "trainer")
    folder.record_config(changed)
    assert re.search(f"resuming.*{named}", "".join(logged))
    assert (folder.saved_config(), folder.lineage) == (changed, started.lineage)


def test_an_environment_that_no_batch_holds_may_be_corrected_or_removed(started):
    typo = config(started.path, orchestrator={"env": [A, {"id": "b", "args": {"levl": 1}}]})
    started.metrics.append("orchestrator", 1, {"env": {"a": {"groups": 2}, "b": {"failures": 9}}})
    started.record_config(typo)
    RunFolder.claim(config(started.path))
    RunFolder.claim(config(started.path, orchestrator={"env": [A, {"id": "b", "args": {"level": 1}}]}))
    with pytest.raises(ConfigError, match=r"env\.a was removed"):
        RunFolder.claim(config(started.path, orchestrator={"env": [{"id": "b"}]}))


def test_a_trainers_start_does_not_make_its_config_the_runs(started):
    started.record_config(config(started.path, orchestrator={"env": [A, {"id": "b"}]}), "trainer")
    assert RunFolder.claim(config(started.path)).saved_config() == config(started.path)


def test_edits_hold_from_their_step_and_a_rewind_moves_them(started):
    def start(first_batch, reward, **changes):
        loaded = {"a": LoadedEnv({"rewards": reward, "data": "same"}, 5)}
        started.record_config(config(started.path, **changes), first_batch=first_batch, environments=loaded)
        return [(edit.step, edit.env, edit.kind) for edit in edits(started)]

    assert start(3, "first") == start(4, "first", max_steps=99) == []
    assert start(6, "second") == [(6, "a", "code")]
    assert start(6, "first") == []
    assert start(9, "second", model={"max_seq_len": 99}) == [(9, None, "config"), (9, "a", "code")]
    assert start(5, "second") == [(5, "a", "code")]


def test_a_new_loss_holds_from_the_next_step_and_a_new_penalty_from_the_next_batch(started):
    started.record_config(config(started.path), "trainer")
    started.weights.folder(2).mkdir()
    edited = config(started.path, trainer={"algorithm": {"kl_weight": 0.1, "length_penalty": 0.1}})
    started.record_config(edited, "trainer")
    started.record_config(edited, first_batch=4)
    found = [(edit.step, edit.text.split()[0]) for edit in edits(started)]
    assert found == [(3, "trainer.algorithm.kl_weight"), (4, "trainer.algorithm.length_penalty")]


def test_another_variable_for_a_secret_is_no_change(tmp_path):
    old, new = (config(tmp_path, orchestrator={"env": [{**A, "args": {"key": key}}]}) for key in ("${A}", "${B}"))
    assert changed_keys(old.model_dump(mode="json"), new) == []


def test_a_new_release_may_add_keys_but_a_default_that_it_changes_is_noticed(tmp_path):
    older = config(tmp_path).model_dump(mode="json")
    del older["orchestrator"]["max_staleness"]
    older["seed"] = 7
    assert [change.key for change in changed_keys(older, config(tmp_path))] == ["seed"]


def test_each_start_is_recorded_with_defaults_and_versions_unless_nothing_is_new(started):
    started.record_config(config(started.path))
    assert [start.role for start in started.starts.all()] == ["run", "orchestrator"]
    record = json.loads((started.path / "config/2.json").read_text())
    assert record["resolved"]["trainer"]["beta2"] == 0.999
    assert "trainer" not in record["config"]
    assert record["packages"]["pytest"] == pytest.__version__


def test_a_start_that_made_no_batch_leaves_the_folder_free(tmp_path):
    first = RunFolder.claim(config(tmp_path))
    first.journal.mkdir()
    RunFolder.claim(config(tmp_path, max_steps=3))
    assert first.journal.exists()
    assert RunFolder.claim(config(tmp_path, seed=1)).lineage == first.lineage
    assert (first.saved_config().seed, first.journal.exists()) == (1, False)
    first.journal.mkdir()
    first.batches.write_chunk(1, 0, [])
    with pytest.raises(ConfigError, match="holds another run"):
        RunFolder.claim(config(tmp_path, seed=2))


def test_the_adapter_may_be_corrected_until_a_step_is_trained(tmp_path):
    folder = RunFolder.claim(config(tmp_path))
    folder.record_config(config(tmp_path))
    folder.journal.mkdir()
    folder.batches.write_chunk(1, 0, [])
    adapted = config(tmp_path, trainer={"lora": {"rank": 4}})
    with folder.processes.hold("orchestrator"), pytest.raises(ConfigError, match="holds another run"):
        RunFolder.claim(adapted)
    RunFolder.claim(adapted).weights.folder(1).mkdir(parents=True)
    assert RunFolder.claim(adapted).journal.exists()
    with pytest.raises(ConfigError, match="lora was removed"):
        RunFolder.claim(config(tmp_path))


def test_two_runs_that_start_together_cannot_share_a_folder(tmp_path):
    with RunFolder.claim(config(tmp_path)).processes.hold("trainer"):
        with pytest.raises(ConfigError, match="holds another run"):
            RunFolder.claim(config(tmp_path, seed=1))
        RunFolder.claim(config(tmp_path))


def test_a_role_is_held_by_one_process(started):
    with started.processes.hold("trainer"):
        assert [process.role for process in started.processes.alive()] == ["trainer"]
        with pytest.raises(ConfigError, match=naming("in use", "trainer")), started.processes.hold("trainer"):
            pass
    assert started.processes.alive() == []


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ConfigError, match=r"already holds thesis\.tex"):
        RunFolder.claim(config(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_folder_of_runs_is_told_from_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RunFolder.claim(config(tmp_path / "runs/first"))
    with pytest.raises(ConfigError, match=naming("run folder", "runs/first?")):
        RunFolder.open(tmp_path / "runs")
