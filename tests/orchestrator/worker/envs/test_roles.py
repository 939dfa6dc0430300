"""Several roles in one episode, from the rollout function to advantages and metrics."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import openai
import pytest

from contracts.config.orchestrator import EvalConfig
from contracts.records import EncodedGroup, Group, unpack_ids
from contracts.roles import comparable_rewards
from contracts.store.validation import find_defect
from inflight_common.host.network import free_port
from inflight_rl.env import Env
from orchestrator.scheduling.advantages import assign_advantages
from orchestrator.scheduling.evaluation.statistics import summarise
from orchestrator.scheduling.reporting.batch import batch_metrics
from testkit.workers import make_config

pytestmark = [pytest.mark.anyio, pytest.mark.quick]


def echo(request):
    return request["messages"][-1]["content"]


def summary(played):
    return Group(group_id=0, env="env", example_id=0, lineage="", version=0, rollouts=played.scored.rollouts)


def debate(margins):
    margins = iter(margins)

    async def rollout(example, policy):
        margin = next(margins)
        for role in ("for", "against", "for"):
            await policy.role(role).chat(f"{role} {margin}")
        return {"margin": margin}

    def won(margin):
        return {"for": margin, "against": -margin, "audience": 7}

    rewards = {"won": won, "spoke": lambda: 1, "opened": lambda: {"for": 1}}
    return Env(["motion"], rollout=rollout, rewards=rewards, weights={"spoke": 0.5, "opened": 0})


async def test_each_role_is_stored_with_its_own_calls_transcript_and_reward(table):
    played = table(debate([1, 3]), echo)
    rollouts = await played.rollouts(size=2)
    assert [(each.episode, each.role, each.reward, each.calls) for each in rollouts] == [
        (0, "for", 1.5, 2),
        (0, "against", -0.5, 1),
        (1, "for", 3.5, 2),
        (1, "against", -2.5, 1),
    ]
    assert [each.components for each in rollouts[:2]] == [{"won": 1, "spoke": 1, "opened": 1}, {"won": -1, "spoke": 1}]
    said = [(call.rollout, bytes(unpack_ids(call.completion_ids)).decode()) for call in played.body.calls]
    assert said == [(0, "for 1"), (0, "for 1"), (1, "against 1"), (2, "for 3"), (2, "for 3"), (3, "against 3")]
    assert {message["content"] for message in played.body.messages(3)} == {"against 3"}
    assert find_defect(EncodedGroup(summary(played), played.scored.body), transcripts=True) is None


@pytest.mark.parametrize(("margins", "advantages"), [([1, 3], [-1, 1, 1, -1]), ([0.1] * 3, [0] * 6)])
async def test_a_seats_edge_is_no_advantage(table, tmp_path, margins, advantages):
    played = table(debate(margins), echo)
    await played.rollouts(size=len(margins))
    assign_advantages([group := summary(played)], make_config(tmp_path, [{"id": "env"}]))
    assert [each.advantage for each in group.rollouts] == advantages
    assert (len(set(comparable_rewards(group.rollouts))) == 1) == (not any(advantages))
    assert batch_metrics(1, [group], {"env": {}})["constant_share"] == (not any(advantages))


async def test_metrics_and_evaluations_count_episodes(table):
    played = table(debate([1, 3]), echo)
    await played.rollouts(size=2)
    figures = batch_metrics(1, [summary(played)], {"env": {}})["env"]["env"]
    assert (figures["rollouts"], figures["turns"], figures["reward"]) == (2, 3, 0.5)
    assert {role: own["reward"] for role, own in figures["roles"].items()} == {"for": 2.5, "against": -1.5}
    evaluated = summarise([summary(played)], 0, EvalConfig(rollouts_per_example=2))
    assert (evaluated["left_out_share"], evaluated["reward"], evaluated["roles"]) == (0, 0.5, figures["roles"])


async def test_players_of_one_role_are_compared_and_an_untrained_role_is_not_stored(table, tmp_path):
    def rollout(example, policy):
        for name in ("solver#1", "solver#2"):
            endpoint = policy.role(name).endpoint()
            with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
                client.responses.create(input=name)
        return {"best": policy.role("judge", trained=False).chat("solver#2").text}

    env = Env(["task"], rollout=rollout, rewards=lambda best: {"solver#1": 0, "solver#2": 0, best: 1})
    played = table(env, echo)
    await played.rollouts()
    assign_advantages([group := summary(played)], make_config(tmp_path, [{"id": "env"}]))
    assert [(each.role, each.advantage) for each in group.rollouts] == [("solver", -0.5), ("solver", 0.5)]
    assert (len(played.servers.requests), len(played.body.calls)) == (3, 2)


@pytest.mark.parametrize(
    ("roles", "reward", "cause"),
    [
        (["a", "b"], {"a": 1}, "none for the role b"),
        (["a", None], {"a": 1}, "outside any role"),
        (["a"], {"a": None}, "not a finite number"),
        ([None], {"a": 1}, "not a finite number"),
        ([""], 1, "needs a name"),
    ],
)
async def test_a_player_without_a_reward_is_a_failure(table, roles, reward, cause):
    async def rollout(example, policy):
        for role in roles:
            await (policy if role is None else policy.role(role)).chat("hello")

    assert cause in (await table(Env(["task"], rollout=rollout, rewards=lambda: reward)).failure()).summary


async def test_a_roles_failed_call_fails_the_episode_even_if_it_is_caught(table):
    async def rollout(example, policy):
        await policy.chat("fine")
        with pytest.raises(OSError, match="lost"):
            await policy.role("judge", trained=False).chat("fail")

    played = table(
        Env(["task"], rollout=rollout, rewards=lambda: 1), lambda r: OSError("lost") if echo(r) == "fail" else "a"
    )
    assert "lost" in (await played.failure()).summary


async def test_rewards_never_get_an_untrained_roles_reply(table):
    async def rollout(example, policy):
        await policy.chat("mine")
        await policy.role("user", trained=False).chat("theirs")

    env = Env(["task"], rollout=rollout, rewards=lambda content, messages: (content, len(messages)) == ("mine", 2))
    assert (await table(env, echo).rollout()).reward == 1


async def test_rewards_get_the_latest_reply_and_each_player_keeps_only_its_own_messages(table):
    async def rollout(example, policy):
        for player, text in ((policy, "draft"), (policy.role("critic#1"), "no"), (policy, "final")):
            await player.chat(text)

    played = table(Env(["task"], rollout=rollout, rewards=lambda content: {"": content == "final", "critic": 2}), echo)
    assert [each.reward for each in await played.rollouts()] == [1, 2]
    assert [{each["content"] for each in played.body.messages(at)} for at in (0, 1)] == [{"draft", "final"}, {"no"}]


@contextmanager
def other_model(requests):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers["Authorization"], request))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": {"role": "assistant", "content": "theirs"}}]}).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def against(url):
    turns = count()

    async def rollout(example, policy):
        asked = await policy.role("user", url=url, model="other", api_key="key").chat(f"Ask {next(turns)}.")
        await policy.chat(asked.text)

    return Env(["task"], rollout=rollout, rewards=lambda: 1)


async def test_another_endpoint_plays_a_role_with_plain_requests(table):
    with other_model(requests := []) as url:
        played = table(against(url), echo)
        (rollout,) = await played.rollouts()
    ((key, request),) = requests
    assert (key, request["model"], "logprobs" in request, "min_p" in request) == ("Bearer key", "other", False, False)
    assert (rollout.role, rollout.calls, echo(played.servers.requests[0])) == (None, 1, "theirs")


async def test_an_endpoint_that_is_down_is_an_outage_and_no_reward(table):
    assert (await table(against(f"http://127.0.0.1:{free_port()}/v1")).failure()).unreachable
