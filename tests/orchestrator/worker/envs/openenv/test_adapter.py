"""Against real OpenEnv servers."""

import threading

import pytest

from inflight_common.errors import ConfigError
from inflight_common.host.network import free_port
from orchestrator.worker.envs import discovery
from testkit.frameworks.bench import NO_ROOM, bench, in_turn
from testkit.frameworks.servers import listening
from testkit.frameworks.venvs import HERE, OPENENV, python_of
from testkit.messages import naming
from testkit.workers import cut_off, tool_call

FAULTS = ["raise", "bad_observation", "nan"]
RESETS = [{"seed": 2}, *({"seed": 2, "fault": fault} for fault in FAULTS)]  # the secret is c


@pytest.fixture(scope="module")
def url():
    port = free_port()
    argv = [python_of(OPENENV), "-m", "uvicorn", "openenv_apps:both", f"--port={port}", "--log-level=warning"]
    with listening(argv, port, cwd=HERE):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def guessing(url, tmp_path_factory):
    args = {"url": f"{url}/guessing", "resets": RESETS, "invalid_action_reward": -2}
    with bench(tmp_path_factory.mktemp("logs"), id="openenv", args=args, max_turns=3) as running:
        yield running


def test_the_rewards_of_the_steps_add_up(guessing):
    (rollout,) = guessing.rollouts(0, in_turn("a", '```json\n{"letter": "c"}\n```'))
    assert (rollout.reward, rollout.calls, rollout.truncated) == (0.75, 2, False)
    assert rollout.components == {"env_reward": 0.75, "invalid_actions": 0, "done": 1}
    system, *dialogue = guessing.requests[-1]["messages"]
    assert '["a", "b", "c", "d"]' in system["content"]
    assert [message["content"] for message in dialogue] == ["guess", "a", "later"]  # and not the secret


def test_an_action_in_the_thinking_is_not_taken(guessing):
    draft = '<think>```json\n{"letter": "c"}\n```'
    (rollout,) = guessing.rollouts(0, in_turn(cut_off(draft), f"{draft}</think>a", "c"))
    assert (rollout.reward, rollout.calls) == (-2 - 0.25 + 1, 3)


def test_an_invalid_action_is_the_policys_mistake(guessing):
    (rollout,) = guessing.rollouts(0, in_turn("z", "c"))
    assert rollout.reward == -2 + 1
    assert guessing.requests[-1]["messages"][-1]["content"].startswith("Invalid action: letter: ")


@pytest.mark.parametrize("script", [in_turn("a", NO_ROOM), in_turn("a", "z", "z")], ids=["context", "max_turns"])
def test_an_episode_that_is_cut_short_keeps_what_it_earned(guessing, script):
    (rollout,) = guessing.rollouts(0, script)
    assert (rollout.truncated, rollout.components["env_reward"], rollout.components["done"]) == (True, -0.25, 0)


@pytest.mark.parametrize(("example", "cause"), [(1, "the board is lost"), (2, "404"), (3, "gave a reward")], ids=FAULTS)
def test_the_environments_failure_is_no_reward(guessing, example, cause):
    assert cause in guessing.failure(example, in_turn("c"))


def test_episodes_fill_the_servers_three_sessions_and_the_rest_wait(guessing):
    three_at_once = threading.Barrier(3, timeout=30)

    def script(_):
        three_at_once.wait()
        return "c"

    assert [rollout.reward for rollout in guessing.rollouts(0, script, size=12)] == [1] * 12


def test_mcp_tools_become_the_models_tools(url, tmp_path):
    with bench(tmp_path, id="openenv", args={"url": f"{url}/counter", "resets": 1}) as counter:
        script = in_turn(
            tool_call("add", {"n": 2}), tool_call("subtract", {}), tool_call("add", "{"), tool_call("add", {"n": 3})
        )
        rollouts = counter.rollouts(0, script, size=4)  # 5 only if no session shares its total
        assert [(each.reward, each.calls, each.tool_errors) for each in rollouts] == [(1, 4, 2)] * 4
        last = counter.requests[-1]
        assert last["tools"][0]["function"]["parameters"]["properties"] == {"n": {"type": "integer"}}
        assert last["messages"][2] == {"role": "tool", "tool_call_id": "call-add", "content": "total 2"}
        assert [(each.reward, each.calls) for each in counter.rollouts(0, in_turn("no tools for me"))] == [(0, 1)]


def test_a_users_functions_render_and_parse(url, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "def render(observation): return observation['hint'].upper()\n"
        "def parse(reply): return {'letter': reply[-1]} if reply.startswith('I say') else None\n"
    )
    args = {"url": f"{url}/guessing", "resets": RESETS, "render": "hooks:render", "parse": "hooks:parse"}
    with bench(tmp_path, tmp_path, id="openenv", args={**args, "system_prompt": "", "reward": "last"}) as running:
        (rollout,) = running.rollouts(0, in_turn("I say d", "c", "I say c"))
        assert (rollout.reward, rollout.components["invalid_actions"]) == (1, 1)
        assert [message["content"] for message in running.requests[1]["messages"]] == ["GUESS", "I say d", "EARLIER"]


def test_a_server_that_we_started_comes_back_after_a_crash(tmp_path):
    args = {"app": "openenv_apps:guessing", "resets": [{"fault": "crash"}, {"seed": 1}]}
    with bench(tmp_path, id="openenv", args=args, venv=OPENENV) as running:
        assert not hasattr(running.play(0, in_turn("a")), "rollouts")
        running.await_restart()
        assert running.rollouts(1, in_turn("b"))[0].reward == 1


def test_a_server_that_does_not_start_stops_the_loading(tmp_path):
    env = {"id": "openenv", "args": {"app": "no_such_module:app"}, "venv": OPENENV}
    with pytest.raises(ConfigError, match=naming("no_such_module:app", "exit code")), bench(tmp_path, **env):
        pass


@pytest.mark.quick
def test_held_out_seeds_are_not_trained_on():
    env = discovery.load("openenv", {"url": "http://127.0.0.1:1", "resets": 50, "held_out": 5})
    seeds = [example["reset"]["seed"] for held_out in (False, True) for example in env.examples(held_out)]
    assert len(set(seeds)) == 55


@pytest.mark.quick
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, naming("args.url", "args.app")),
        ({"url": "localhost:8000"}, naming("args.url", "'localhost:8000'")),
        ({"url": "http://127.0.0.1:1", "reward": "mean"}, naming("args.reward", "'mean'")),
        ({"url": "http://127.0.0.1:1", "parse": "nowhere:parse"}, "args.parse: can't load"),
        ({"url": "http://127.0.0.1:1", "resets": "absent.jsonl"}, "absent.jsonl can't be read"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(ConfigError, match=message):
        discovery.load("openenv", args)
