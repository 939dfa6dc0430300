import json

import pytest

from contracts.config.keep import KeepConfig
from contracts.store import files
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from contracts.store.retention import best_versions, expired_checkpoints
from orchestrator.scheduling.pruning import expired_weights, prune, trim_logs
from testkit.runs import Part
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer


def make_steps(path, steps):
    for step in steps:
        (path / f"step_{step}").mkdir(parents=True)


def test_weights_that_are_needed_outlast_the_newest_few(tmp_path):
    make_steps((folder := RunFolder(tmp_path)).weights.path, range(1, 6))
    assert expired_weights(folder, KeepConfig(weights=2), needed=lambda version: version == 2) == [1, 3]
    assert expired_weights(folder, KeepConfig(weights="all"), needed=lambda version: False) == []


def test_checkpoints_of_every_nth_step_stay_beside_the_newest():
    steps = [10, 20, 30, 40, 50, 55]
    assert expired_checkpoints(KeepConfig(checkpoints=1), steps) == [10, 20, 30, 40, 50]
    assert expired_checkpoints(KeepConfig(checkpoints=2, checkpoint_every=20), steps) == [10, 30]
    assert expired_checkpoints(KeepConfig(checkpoints="all"), steps) == []


@pytest.mark.parametrize(
    ("checkpoints", "keep", "left"),
    [
        ([], {}, range(1, 9)),
        ([4], {}, range(1, 9)),  # if it is damaged, the replay starts from the base model
        ([4, 6], {}, range(4, 9)),
        ([2, 5, 7], {"checkpoint_every": 2}, range(5, 9)),
        ([2, 5, 7], {"checkpoints": "all"}, range(2, 9)),
        ([8], {"checkpoints": 1, "batches": 3}, [6, 7, 8]),
    ],
)
def test_batches_stay_while_a_replay_needs_them(tmp_path, checkpoints, keep, left):
    folder = RunFolder(tmp_path)
    for step in range(1, 9):
        folder.batches.write_seal(Seal(step=step, chunks=0, groups=0))
    make_steps(folder.batches.path, [9])  # still open
    make_steps(folder.checkpoints, checkpoints)
    prune(folder, KeepConfig(**{"batches": 1, **keep}), [], [])
    assert files.numbered(folder.batches.path) == [*left, 9]


def test_the_newest_quarantined_things_stay(tmp_path):
    folder = RunFolder(tmp_path)
    for name in ("8-damaged", "9-rewind", "10-damaged", "2a-a-users-own"):
        (folder.quarantine / name / "inner").mkdir(parents=True)
    prune(folder, KeepConfig(set_aside=2), [], [])
    assert {path.name for path in folder.quarantine.iterdir()} == {"9-rewind", "10-damaged", "2a-a-users-own"}


def test_the_best_versions_go_by_the_mean_of_whole_evaluations():
    rewards = {0: {"a": 9, "b": 9}, 1: {"a": 0.25, "b": 0.75}, 2: {"a": 0.9}, 3: {"a": 0.5, "b": 0.5}, 4: {}}
    assert best_versions(9, rewards | {5: {"a": 0, "b": 0.1}}) == [3, 1, 5, 2]
    assert best_versions(0, rewards) == []


def test_a_log_is_bounded_while_its_writer_holds_it_open(tmp_path):
    (tmp_path / "short.log").write_text("kept\n")
    with (tmp_path / "long.log").open("ab", buffering=0) as log:
        for number in range(1000):
            log.write(b"line %d\n" % number)
            if number % 200 == 150:
                trim_logs(tmp_path, KeepConfig(log_mib=1 / 1024))
    assert {path.name: path.stat().st_size <= 1024 for path in tmp_path.iterdir()} == dict.fromkeys(
        ["short.log", "long.log", "long.log.1"], True
    )
    lines = ((tmp_path / "long.log.1").read_text() + (tmp_path / "long.log").read_text()).splitlines()
    assert len(lines) > 150
    assert lines == [f"line {number}" for number in range(1000 - len(lines), 1000)]


PEAKED = """
import re
from inflight_rl.env import Env

async def rollout(example, policy):
    print("chatter " * 100)
    return (await policy.chat([{"role": "user", "content": "a"}])).text

def nearness(reply):
    # The reply is the label of the weights that made it.
    return -abs(int(re.search("[0-9]+$", reply)[0]) - 4.5)

def load_environment():
    return Env(["a", "b"], rollout=rollout, rewards=nearness)
"""


def test_the_best_weights_and_their_transcripts_outlast_a_resume(config_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "peaked.py").write_text(PEAKED)
    keep = {"weights": 1, "best_weights": 2, "evals": 1, "log_mib": 1 / 256}
    with sleeping_servers() as servers:
        config = config_for(servers, orchestrator={"env": [{"id": "peaked"}], "eval": {"interval": 2}}, keep=keep)
        for steps in (6, 12):
            with sleeping_trainer(config, last_step=steps) as folder:  # noqa: SIM117
                with Part("orchestrator", config, "--max_steps", steps) as orchestrator:
                    orchestrator.finish()
    assert folder.weights.versions() == files.numbered(folder.evals, "step_", ".jsonl") == [4, 6, 12]
    assert json.loads((folder.evals / "step_4.jsonl").read_text().splitlines()[0])["reward"] == -0.5
    assert [row["step"] for row in folder.metrics.merged() if "eval" in row] == list(range(0, 13, 2))
    assert any(b"chatter" in path.read_bytes() for path in folder.logs.glob("*.1"))
