"""The real orchestrator and workers, started again after the user's edits."""

import random
import shutil
from collections import Counter

import pytest

from contracts.config import load_config
from contracts.store.edits import edits
from contracts.store.folder import RunFolder
from orchestrator.scheduling.log.recovery import last_state
from orchestrator.scheduling.resuming import has_data_left
from testkit.messages import names
from testkit.runs import Part, rl
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer

SMALL = {"batch_size": 8, "rollouts_per_example": 2, "max_epochs": 1}
OWN = """
from inflight_rl.env import Env

def load_environment(count=40, padding=0):
    rows = [{{"prompt": f"own {{number}}", "padding": "x" * padding * (number % 2)}} for number in range(count)]
    return Env(rows, rewards=lambda reply: {reward})
"""


@pytest.fixture(scope="module")
def server():
    with sleeping_servers() as [server]:
        yield server


@pytest.fixture
def configure(server, config_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN.format(reward=0))

    def configure(envs, max_steps=None, limits=None, **keys):
        return config_for([server], max_steps=max_steps, limits=limits, orchestrator={**SMALL, "env": envs, **keys})

    return configure


def run(config, code=0):
    with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
        return folder, orchestrator.finish(code)


def groups(folder):
    return [(step, each) for step in folder.batches.steps() for each in folder.batches.read_step(step)]


def excluded(folder):
    pools = last_state(folder).pools.values()
    return [(position, pool) for own in pools for position, pool in own.items() if pool != "normal"]


def prompts(folder):
    return Counter(each.decode_body().messages(0)[-2]["content"] for _, each in groups(folder))


def test_a_file_may_be_shuffled_edited_and_split_for_evaluation(configure, tmp_path):
    def write(numbers):
        (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"q{each},{each}\n" for each in numbers))

    qa = [{"id": "qa", "args": {"path": "q.csv"}}]
    write(range(40))
    folder, _ = run(configure(qa, max_steps=3))
    before = prompts(folder)
    write(rows := random.Random(0).sample([*range(5, 50), 49], 46))
    run(configure(qa))
    assert prompts(folder) == Counter(f"q{each}" for each in rows) | before
    last = [each for step, each in groups(folder) if step > 4]
    assert all(each.decode_body().messages(0)[0]["content"] == f"q{rows[each.group.example_id]}" for each in last)
    assert [(edit.step, edit.kind) for edit in edits(folder)] == [(4, "examples")]
    _, output = run(configure(qa, max_epochs=2, eval={}))
    assert names(output, "4 of", "held out", "trained on")


def test_a_start_that_failed_leaves_no_trace_and_a_dry_run_foresees_it(configure):
    own = {"id": "own"}
    folder, _ = run(configure([own], max_steps=1))
    typo = configure([own, {"id": "own", "name": "more", "args": {"cuont": 4}}])
    stored = {path: path.stat().st_mtime_ns for path in folder.path.rglob("*")}
    dry_run = rl("train", typo, "--dry-run", check=False)
    assert (dry_run.returncode, "cuont" in dry_run.stderr) == (2, True)
    assert {path: path.stat().st_mtime_ns for path in folder.path.rglob("*")} == stored
    assert "cuont" in run(typo, code=2)[1]
    assert len(folder.saved_config().orchestrator.env) == 1
    run(config := configure([own]))
    shutil.rmtree(folder.examples)  # as an earlier release left it
    assert not has_data_left(load_config(config), RunFolder(folder.path))
    assert list(folder.examples.glob("*/*.bin"))
    config = configure([own, {"id": "own", "name": "more", "args": {"count": 4}}])
    assert has_data_left(load_config(config), RunFolder(folder.path))
    run(config)
    assert Counter(each.group.env for _, each in groups(folder)) == {"own": 40, "more": 4}


def test_an_edited_reward_holds_from_one_step_and_a_raised_limit_brings_examples_back(configure, tmp_path):
    own = [{"id": "own", "args": {"padding": 2**20}}]
    folder, _ = run(configure(own, max_steps=2, limits={"row_mib": 0.5}))
    assert {(position % 2, pool) for position, pool in excluded(folder)} == {(1, "unusable")}
    (tmp_path / "own.py").write_text(OWN.format(reward="1.0"))
    _, output = run(configure(own))
    assert "hold from step 3" in output
    assert [(edit.step, edit.env, edit.kind) for edit in edits(folder)] == [(3, "own", "code")]
    assert all(each.group.rollouts[0].reward == (step >= 3) for step, each in groups(folder))
    assert (prompts(folder), excluded(folder)) == ({f"own {number}": 1 for number in range(40)}, [])
