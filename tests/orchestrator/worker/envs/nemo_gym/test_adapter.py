"""Against real NeMo Gym servers: its own simple_agent, and a resources server built on its classes."""

import json
import sys

import pytest

from inflight_common.errors import ConfigError
from inflight_common.host.network import free_port
from orchestrator.worker.envs import discovery
from testkit.frameworks import venvs
from testkit.frameworks.bench import NO_ROOM, bench, in_turn
from testkit.frameworks.gym.rows import write_rows
from testkit.frameworks.servers import listening
from testkit.messages import naming
from testkit.workers import tool_call

GYM = venvs.HERE / "gym"
ROW = {"start": 10, "target": 15}
SOLUTION = in_turn(tool_call("add", {"n": 2}), tool_call("add", {"n": 3}), "done")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    faulty = [{**ROW, "fault": "judge"}, {**ROW, "fault": "raise"}, {"target": 15}]
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROW, *faulty)


@pytest.fixture(scope="module")
def running():
    """The ports of servers that were started as Gym's launcher starts them. With this config, agents name their
    rollout in the model's path."""
    ports = {name: free_port() for name in ("tally", "agent", "policy_model", "head")}

    def server(name, kind, folder, **settings):
        return {kind: {folder: {"entrypoint": "app.py", "host": "127.0.0.1", "port": ports[name], **settings}}}

    uses = {
        "resources_server": {"type": "resources_servers", "name": "tally"},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
    }
    config = {
        "tally": server("tally", "resources_servers", "tally", domain="agent"),
        "agent": server("agent", "responses_api_agents", "simple_agent", **uses),
        "policy_model": server("policy_model", "responses_api_models", "inflight_rl"),
        "head_server": {"host": "127.0.0.1", "port": ports["head"]},
        "observability_enabled": True,
        "dry_run": False,
    }
    python = venvs.python_of(venvs.nemo_gym())

    def start(name, *argv):
        variables = {"NEMO_GYM_CONFIG_DICT": json.dumps(config), "NEMO_GYM_CONFIG_PATH": name}
        return listening([python, *argv], ports[name], **variables)

    with (
        start("tally", GYM / "resources_servers/tally/app.py"),
        start("agent", "-m", "responses_api_agents.simple_agent.app"),
    ):
        yield ports


@pytest.fixture(scope="module", params=["configs", "agent_url", "resources_url"])
def gym(request, rows, tmp_path_factory):
    if request.param == "configs":
        env = {"args": {"path": rows, "configs": ["tally.yaml"]}, "venv": venvs.nemo_gym()}
    elif request.param == "agent_url":
        ports = request.getfixturevalue("running")
        listen = f"127.0.0.1:{ports['policy_model']}"
        env = {"args": {"path": rows, "agent_url": f"http://127.0.0.1:{ports['agent']}", "listen": listen}}
    else:
        env = {
            "args": {"path": rows, "resources_url": f"http://127.0.0.1:{request.getfixturevalue('running')['tally']}"}
        }
    with bench(tmp_path_factory.mktemp("logs"), GYM, id="nemo-gym", **env) as loaded:
        yield loaded


def test_each_rollout_has_a_session_of_its_own_and_its_own_calls(gym):
    for rollout in gym.rollouts(0, SOLUTION, size=6):
        assert (rollout.reward, rollout.calls, rollout.truncated) == (1, 3, False)
        assert rollout.components == {"hit": 1, "total": 15, "items": 5}
    last = max(gym.requests, key=lambda request: len(request["messages"]))
    assert [(message["role"], message["content"]) for message in last["messages"]] == [
        *[("user", "tally"), ("assistant", ""), ("tool", "12"), ("assistant", ""), ("tool", "15")]
    ]
    assert last["tools"][0]["function"]["name"] == "add"


def test_a_bad_tool_call_is_told_to_the_model(gym):
    (rollout,) = gym.rollouts(0, in_turn(tool_call("add", {"n": "many"}), tool_call("add", "{"), "done"))
    assert (rollout.reward, rollout.components["total"]) == (0, 10)
    assert "valid integer" in gym.requests[-1]["messages"][2]["content"]


def test_a_history_that_outgrows_the_context_is_still_verified(gym):
    (rollout,) = gym.rollouts(0, in_turn(tool_call("add", {"n": 5}), NO_ROOM))
    assert (rollout.reward, rollout.calls, rollout.truncated) == (1, 1, True)


@pytest.mark.parametrize(("example", "cause"), [(1, "the judge is down"), (2, "the verifier broke"), (3, "start")])
def test_a_failure_is_no_reward(gym, example, cause):
    assert cause in gym.failure(example, SOLUTION)


def test_the_model_can_not_call_the_verifier_as_a_tool(running, rows, tmp_path):
    args = {"path": rows, "resources_url": f"http://127.0.0.1:{running['tally']}"}
    with bench(tmp_path, id="nemo-gym", args=args) as gym:
        (rollout,) = gym.rollouts(0, in_turn(tool_call("seed_session", {"start": 15}), "done"))
    assert (rollout.reward, rollout.tool_errors) == (0, 1)


def test_a_judge_may_not_be_the_policy(rows, tmp_path):
    judge = {"judge_model_server": {"type": "responses_api_models", "name": "policy_model"}}
    args = {"path": rows, "configs": ["tally.yaml"], "overrides": {"tally": {"resources_servers": {"tally": judge}}}}
    env = {"id": "nemo-gym", "args": args, "venv": venvs.nemo_gym()}
    with pytest.raises(ConfigError, match="the server tally calls policy_model"), bench(tmp_path, GYM, **env):
        pass


def test_without_the_package_the_error_says_how_to_get_it(rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "nemo_gym", None)
    with pytest.raises(ConfigError, match=r'venv = \{ install = \["nemo-gym"\]'):
        discovery.load("nemo-gym", {"path": rows, "configs": ["tally.yaml"]})


@pytest.mark.quick
@pytest.mark.parametrize(("line", "fault"), [("{", "not JSON"), ("{}", "responses_create")])
def test_a_bad_row_is_reported_with_its_line(tmp_path, line, fault):
    write_rows(path := tmp_path / "rows.jsonl", ROW)
    path.write_text(f"{path.read_text()}\n{line}\n")
    with pytest.raises(ConfigError, match=naming("line 3", fault)):
        discovery.load("nemo-gym", {"path": str(path), "resources_url": "http://127.0.0.1:1"})
