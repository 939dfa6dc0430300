"""Each tracker with its real client, by reading back what that wrote."""

import json
import os
import signal
import struct
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from inflight_common.errors import ConfigError
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.reporting.trackers.running import check_trackers
from testkit.messages import names
from testkit.runs import Part, rl
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer
from testkit.wandb_server import wandb_server
from testkit.watched import add_evaluation, add_step, new_run

SECRET = "correct-horse-battery"


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Even an offline client is told of no host but this one."""
    with wandb_server() as server:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb-home"))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("OPENAI_API_KEY", SECRET)
        yield server


def tensorboard_curve(folder, tag, lineage=None):
    events = EventAccumulator(str(folder.path / "trackers/tensorboard" / (lineage or folder.lineage))).Reload()
    return [(each.step, each.value) for each in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []


def offline_records(folder):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, of pieces of records."""
    (path,) = folder.path.glob(f"trackers/wandb/offline-run-*-{folder.lineage}/*.wandb")
    data, at, pieces = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def offline_curve(folder, key):
    items = [record.history.item for record in offline_records(folder) if record.HasField("history")]
    rows = [{each.key or each.nested_key[0]: json.loads(each.value_json) for each in row} for row in items]
    return [(row["step"], row[key]) for row in rows if key in row]


def online_curve(server, folder, key):
    rows = map(json.loads, server.history.get(folder.lineage, []))
    return [(row["step"], row[key]) for row in rows if key in row]


def until(done):
    Wait("the trackers", 120, "").block_until(done, 0.1)


def test_curves_go_on_after_a_crash_and_late_evaluations_land_at_their_step(tmp_path):
    envs = {"env": [{"id": "testkit.envs.echo", "name": "a", "args": {"api_key": "${OPENAI_API_KEY}"}}]}
    _, folder = new_run(tmp_path, orchestrator=envs, trackers={"tensorboard": True, "wandb": {"offline": True}})
    add_evaluation(folder, 0, {"a": 0.25})
    for step in (1, 2, 3):
        add_step(folder, step, {"a": step / 8, SECRET: 0.0})
    add_step(folder, 4, {"a": -1.0}, publish=False)  # the crash came before its weights, so it is done again
    rl("track", folder.path)
    (events,) = folder.path.glob("trackers/tensorboard/*/*")
    os.truncate(events, events.stat().st_size - 9)
    add_step(folder, 4, {"a": 0.5})
    add_evaluation(folder, 2, {"a": 0.75})
    rl("track", folder.path)
    for curve in (tensorboard_curve, offline_curve):
        assert curve(folder, "env/a/reward") == curve(folder, "loss") == [(step, step / 8) for step in (1, 2, 3, 4)]
        assert curve(folder, "eval/a") == [(0, 0.25), (2, 0.75)]
    records = list(offline_records(folder))
    assert ("*", "step") in [(record.metric.glob_name, record.metric.step_metric) for record in records]
    assert any("OPENAI_API_KEY" in str(record.config) for record in records)
    sent = [path.read_bytes() for path in folder.path.glob("trackers/**/*") if path.is_file()]
    assert SECRET.encode() not in b"".join(sent)


def test_a_mean_is_sent_with_what_it_leaves_out_also_from_an_evaluation_that_is_run_again(tmp_path, server):
    _, folder = new_run(tmp_path, trackers={"tensorboard": True, "wandb": {}})
    add_step(folder, 1, {"a": 0.5}, left_out_share=0.25)
    for rewards, share in (({}, 1.0), ({"a": 0.75}, 0.5)):
        folder.metrics.append("eval", 1, {"eval": rewards, "eval_env": {"a": {"left_out_share": share}}, "eval_s": 1.0})
        rl("track", folder.path)
    for curve in (tensorboard_curve, partial(online_curve, server)):
        assert curve(folder, "env/a/left_out_share") == [(1, 0.25)]
        assert curve(folder, "eval_env/a/left_out_share") == [(1, 1.0), (1, 0.5)]
        assert curve(folder, "eval/a") == [(1, 0.75)]


@pytest.mark.quick
def test_a_rewound_run_gets_a_new_curve(tmp_path):
    _, folder = new_run(tmp_path)
    assert "--trackers.tensorboard true" in rl("track", folder.path, check=False).stderr
    for step in (1, 2):
        add_step(folder, step, {"a": 0.25})
    rl("track", folder.path, "--trackers.tensorboard", "true")
    rl("rewind", folder.path, "--step", "0")
    add_step(folder, 1, {"a": 0.5})
    rl("track", folder.path, "--trackers.tensorboard", "true")
    assert tensorboard_curve(folder, "reward", folder.lineages.all()[0].name) == [(1, 0.25), (2, 0.25)]
    assert tensorboard_curve(folder, "reward", folder.lineages.all()[1].name) == [(1, 0.5)]


def test_training_outlasts_every_outage_and_the_trackers_catch_up(config_for, server):
    trackers = {"tensorboard": True, "wandb": {}, "timeout_s": 10, "finish_timeout_s": 1}
    server.up.clear()
    with sleeping_servers() as servers:
        config = config_for(servers, max_steps=6, trackers=trackers)
        with Part("orchestrator", config) as orchestrator:
            with sleeping_trainer(config, last_step=2) as folder:  # W&B hangs from the start
                orchestrator.until(lambda: folder.weights.newest() == 2 and server.unanswered)
            server.up.set()
            until(lambda: folder.lineage in server.history and len(tensorboard_curve(folder, "reward")) == 2)
            server.up.clear()  # midway, and to the end
            os.kill(folder.processes.last("tracker-tensorboard").pid, signal.SIGSTOP)
            with sleeping_trainer(config, last_step=4):
                until(lambda: len(tensorboard_curve(folder, "reward")) == 4)
            with sleeping_trainer(config):
                output = orchestrator.finish()
    assert names(output, "tensorboard", "hung")
    assert names(output, "wandb", "behind", f"rl track {folder.path}")
    assert not folder.processes.alive()
    server.up.set()
    rewards = [(row["step"], row["reward"]) for row in folder.metrics.merged()]
    catch_up = ("track", folder.path, "--trackers.timeout_s", "120")
    rl(*catch_up)
    del server.history[folder.lineage][-2:]  # as if the client had been killed with these in hand
    add_evaluation(folder, 1, {"a": 0.75})  # it belongs before a row that W&B has already
    rl(*catch_up)
    assert online_curve(server, folder, "eval/a") == [(1, 0.75)]
    assert len(rewards) == 6
    assert online_curve(server, folder, "reward") == rewards
    assert tensorboard_curve(folder, "reward") == rewards
    for secret in (SECRET, (folder.path / "key").read_text(), "0" * 40):
        assert secret.encode() not in b"".join(server.received)


@pytest.mark.quick
@pytest.mark.parametrize(("name", "value"), [("tensorboard", True), ("wandb", {})])
def test_a_missing_client_is_refused_with_the_install_command(tmp_path, monkeypatch, name, value):
    monkeypatch.setattr("inflight_common.extras.find_spec", lambda module: None)
    with pytest.raises(ConfigError, match=f"Run: .*{name}"):
        check_trackers(new_run(tmp_path, trackers={name: value})[0])
