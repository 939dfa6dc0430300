"""verifiers 0.4, in a virtual environment beside our 0.3."""

import pytest

from inflight_common.errors import ConfigError
from inflight_common.host.network import free_port
from orchestrator.worker.envs import discovery
from testkit.frameworks.bench import bench, in_turn
from testkit.frameworks.servers import listening
from testkit.frameworks.venvs import CACHE, HERE, VERIFIERS_V1, python_of
from testkit.workers import cut_off, tool_call

LOCAL = {"runtime": {"type": "subprocess"}}
LETTERS = {"taskset": {"id": "letters-v1", "letters": "ab!?rm"}, "agent": LOCAL}
SERVE = """
from verifiers.v1.serve.server import EnvServer
from verifiers.v1.utils.loaders import resolve_env_config
EnvServer.run_server(config=resolve_env_config({env!r}), address={address!r})
"""


def v1(logs, **args):
    return bench(logs, id="verifiers-v1", args=args, venv=VERIFIERS_V1)


def echo(request):
    return request["messages"][-1]["content"]


@pytest.fixture(scope="module", params=["here", "served"])
def letters(request, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    if request.param == "here":
        with v1(logs, env=LETTERS, held_out=1) as running:
            yield running
        return
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    argv = [python_of(VERIFIERS_V1), "-c", SERVE.format(env=LETTERS, address=address)]
    with listening(argv, port), v1(logs, env=LETTERS, held_out=1, address=address) as running:
        yield running


def test_rewards_are_weighted_and_every_signal_is_kept(letters):
    assert letters.loaded.train_examples == 5
    group = letters.play(0, echo, size=3)
    assert [(each.reward, each.calls) for each in group.rollouts] == [(2, 1)] * 3
    assert (group.rollouts[0].components, group.reward_weights) == ({"echoed": 1, "length": 1}, {"echoed": 2})
    assert letters.requests[0]["messages"] == [{"role": "user", "content": "b"}]  # a is held out
    assert letters.rollouts(0, in_turn("wrong"))[0].components == {"echoed": 0, "length": 5}


@pytest.mark.parametrize(("example", "cause"), [(1, "the grader broke"), (2, "has no reward")])
def test_a_failure_is_no_reward(letters, example, cause):
    assert cause in letters.failure(example, echo)


def test_a_response_that_reaches_max_tokens_is_scored_as_truncated(letters):
    (rollout,) = letters.rollouts(3, in_turn(cut_off("r")))
    assert (rollout.reward, rollout.truncated) == (2, True)


def test_its_own_chat_harness_calls_tools(tmp_path):
    agent = {**LOCAL, "harness": {"id": "null"}}
    with v1(tmp_path, env={"taskset": {"id": "letters-v1", "task": {"tools": True}}, "agent": agent}) as running:
        (rollout,) = running.rollouts(0, in_turn(tool_call("case_lower", {"text": "A"}), "a"))
        assert (rollout.reward, rollout.calls) == (2, 2)
        assert running.requests[-1]["messages"][-1]["content"] == "a"


def test_a_harness_that_speaks_anthropics_api_is_trained(letters):
    (rollout,) = letters.rollouts(4, echo)
    assert (rollout.reward, rollout.calls, rollout.role) == (2, 1, None)


def test_best_of_n_gives_each_attempt_its_own_reward_and_a_package_needs_no_venv(tmp_path):
    args, replies = {"taskset": str(HERE / "letters_v1"), "env": {"id": "best-of-n", "n": 2}}, [cut_off("wrong"), "a"]
    with bench(tmp_path, id="verifiers-v1", args=args) as running:
        rollouts = running.rollouts(0, lambda request: replies.pop(0))
    assert [(each.role, each.reward, each.components["best"]) for each in rollouts] == [
        ("agent", 0, 0),
        ("agent", 2, 1),
    ]
    assert [each.truncated for each in rollouts] == [True, False]


@pytest.mark.parametrize(("env", "role"), [({}, None), ({"id": "best-of-n", "n": 1}, "agent")])
def test_an_episode_that_times_out_is_compared_with_the_others(tmp_path, env, role):
    keys = {"args": {"env": LETTERS | env}, "venv": VERIFIERS_V1, "rollout_timeout_s": 6, "timeout_reward": -1}
    replies = ["hang", "a"]
    with bench(tmp_path, id="verifiers-v1", **keys) as running:
        rollouts = running.rollouts(0, lambda request: replies.pop(0), size=2)
    assert {(each.role, each.reward) for each in rollouts} == {(role, -1), (role, 2)}


def test_self_play_trains_each_seat_on_its_own_calls_and_not_the_referee(tmp_path):
    env, replies = {"id": "duel-v1", "taskset": {"id": "letters-v1"}}, ["x", "yy", "fair"]
    with v1(tmp_path, env=env | dict.fromkeys(("left", "right", "referee"), LOCAL)) as running:
        rollouts = running.rollouts(0, lambda request: replies.pop(0))
    assert [(each.role, each.reward) for each in rollouts] == [("left", -1), ("right", 1)]
    assert [running.body.messages(call.rollout)[-1]["content"] for call in running.body.calls] == ["x", "yy"]


def test_a_cloud_sandbox_without_a_key_is_refused_at_the_start(tmp_path, monkeypatch):
    python_of(VERIFIERS_V1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    monkeypatch.setenv("HOME", str(tmp_path))  # where `prime login` keeps its key
    monkeypatch.delenv("PRIME_API_KEY", raising=False)
    env = {"taskset": {"id": "letters-v1"}}
    with pytest.raises(ConfigError, match="Prime sandbox"), v1(tmp_path, env=env):
        pass


def test_an_older_environment_that_got_0_4_is_told_what_to_pin(tmp_path):
    (tmp_path / "older.py").write_text("from verifiers import SingleTurnEnv")
    with (
        pytest.raises(ConfigError, match="dropped the earlier API"),
        bench(tmp_path, tmp_path, id="older", venv=VERIFIERS_V1),
    ):
        pass


def test_our_own_verifiers_is_too_old_and_the_error_says_what_to_do():
    with pytest.raises(ConfigError, match=r"needs verifiers 0.4, and 0.3.* venv = "):
        discovery.load("verifiers-v1", {"env": LETTERS})
