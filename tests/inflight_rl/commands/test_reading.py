import json
import os

import msgspec
import pytest

from contracts.config import Config
from contracts.records import Body, Call, EncodedGroup, Group, Rollout, link_calls, pack_floats, pack_ids
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_rl.commands import metrics, rollouts, status
from testkit.messages import naming

pytestmark = pytest.mark.quick

REPLY = "héllo \x1b[2J \x9b2J \u2028 \n"


def call(rollout, prompt, completion, version=0):
    return Call(
        rollout=rollout,
        prompt_tail=pack_ids(prompt),
        completion_ids=pack_ids(completion),
        logprobs=pack_floats([-0.5] * len(completion)),
        temperature=1.0,
        version=version,
        end_version=1,
    )


def group(group_id):
    calls = [call(0, [1, 2], [3]), call(0, [1, 2, 3, 4], [5, 6], version=1), call(1, [1, 2], [7])]
    transcripts = [json.dumps([{"role": "assistant", "content": text}]).encode() for text in (REPLY, "b")]
    summaries = [
        Rollout(reward=1.0, advantage=0.5, start_version=0, end_version=1, calls=2),
        Rollout(reward=0.0, advantage=-0.5, start_version=0, end_version=1),
    ]
    summary = Group(group_id=group_id, env="echo", example_id=9, lineage="x", version=0, rollouts=summaries)
    return EncodedGroup(summary, msgspec.msgpack.encode(Body(calls=link_calls(calls), transcripts=transcripts)))


@pytest.fixture
def folder(tmp_path):
    """Two sealed steps of one group each, and a third that is still being written."""
    folder = RunFolder.claim(Config.model_validate({"output_dir": tmp_path, "model": {"name": "m"}}))
    for step in (1, 2, 3):
        folder.batches.write_chunk(step, 0, [group(10 * step)])
    for step in (1, 2):
        folder.batches.write_seal(Seal(step=step, chunks=1, groups=1))
    return folder


@pytest.fixture
def lines(folder, capsys):
    def read(command, *words):
        command.main([str(folder.path), *words])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return read


def test_rollouts_are_those_of_the_sealed_steps(lines):
    found = lines(rollouts)
    assert [(line["step"], line["group_id"], line["reward"], line["advantage"]) for line in found] == [
        (1, 10, 1.0, 0.5),
        (1, 10, 0.0, -0.5),
        (2, 20, 1.0, 0.5),
        (2, 20, 0.0, -0.5),
    ]
    assert len({line["rollout_id"] for line in found}) == 4
    assert [found[0][key] for key in ("env", "example_id", "start_version", "end_version")] == ["echo", 9, 0, 1]
    assert "calls" not in found[0]
    assert lines(rollouts, "--step", "2") == found[2:]


def test_tokens_give_each_call_its_whole_prompt(lines):
    first, second = lines(rollouts, "--step", "1", "--tokens")
    keys = ("prompt_ids", "completion_ids", "logprobs", "version", "end_version")
    assert [[each[key] for key in keys] for each in first["calls"] + second["calls"]] == [
        [[1, 2], [3], [-0.5], 0, 1],
        [[1, 2, 3, 4], [5, 6], [-0.5, -0.5], 1, 1],
        [[1, 2], [7], [-0.5], 0, 1],
    ]
    assert len(second["calls"]) == 1


def test_a_models_text_is_kept_but_cannot_steer_the_terminal(folder, capsys):
    rollouts.main([str(folder.path), "--step", "1"])
    line = capsys.readouterr().out.split("\n")[0]
    assert line.isprintable()
    assert json.loads(line)["messages"] == [{"role": "assistant", "content": REPLY}]


def test_a_step_without_a_batch_is_refused_with_the_range(folder):
    with pytest.raises(ConfigError, match=naming("step 3", "1 to 2")):
        rollouts.main([str(folder.path), "--step", "3"])


def test_metrics_are_one_valid_json_line_a_step(folder, lines):
    folder.metrics.append("eval", 0, {"eval": {"echo": 0.25}})
    folder.metrics.append("orchestrator", 1, {"reward": 0.5})
    folder.metrics.append("trainer", 1, {"loss": 0.125, "grad_norm": float("nan")})
    assert lines(metrics) == [
        {"step": 0, "eval": {"echo": 0.25}, "phase": "rl"},
        {"step": 1, "reward": 0.5, "loss": 0.125, "grad_norm": None, "phase": "rl"},
    ]


def test_status_gives_the_newest_version_and_only_living_processes(folder, lines):
    folder.weights.folder(2).mkdir(parents=True)
    with folder.processes.hold("orchestrator"):
        pass
    with folder.processes.hold("trainer"):
        (found,) = lines(status, "--json")
    assert found["step"] == 2
    assert [(each["role"], each["pid"]) for each in found["processes"]] == [("trainer", os.getpid())]


@pytest.mark.parametrize("command", [rollouts, metrics, status])
def test_a_folder_that_is_no_run_is_refused(command, tmp_path):
    with pytest.raises(ConfigError, match="not a run folder"):
        command.main([str(tmp_path / "typo")])
