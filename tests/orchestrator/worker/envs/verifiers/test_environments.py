"""Real verifiers environments against a scripted model."""

import asyncio
import threading

import pytest
import verifiers as vf
from datasets import Dataset

from orchestrator.worker.envs.interface import PromptTooLongError
from orchestrator.worker.envs.verifiers.adapter import VerifiersEnvironment
from testkit.workers import caught_warnings, tool_call
from tests.envs.support import play

pytestmark = [pytest.mark.anyio, pytest.mark.quick]


def adapted(kind, *rewards, **options):
    options.setdefault("rubric", vf.Rubric(funcs=list(rewards)))
    return VerifiersEnvironment(kind(dataset=Dataset.from_list([{"question": "Say a.", "answer": "a"}]), **options))


def correct(completion, answer):
    return float(completion[-1]["content"] == answer)


class Again(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [vf.UserMessage(content="again")]


async def test_a_single_turn_environment(table):
    with caught_warnings() as warnings:
        env = adapted(vf.SingleTurnEnv, correct, system_prompt="Be brief.", sampling_args={"seed": 1, "stop": ["."]})
    played = table(env)
    rollout = await played.rollout()
    assert (rollout.reward, rollout.components) == (1.0, {"correct": 1.0, "num_turns": 1.0})
    assert [message["content"] for message in played.body.messages(0)] == ["Be brief.", "Say a.", "a"]
    [sent] = played.servers.requests
    assert (sent["stop"], "seed" in sent, "(seed)" in warnings[0]) == (["."], False, True)
    assert len(env.examples(held_out=True)) == 0  # not its training rows


async def test_an_empty_reply_is_scored_like_any_other(table):
    rollout = await table(adapted(vf.SingleTurnEnv, correct), [""]).rollout()
    assert (rollout.reward, rollout.calls) == (0.0, 1)


@pytest.mark.parametrize(
    ("own_limit", "keys", "script", "truncated"),
    [(3, {}, "xyaz", False), (-1, {"max_turns": 3}, "xyaz", True), (-1, {}, [*"xya", PromptTooLongError()], True)],
)
async def test_a_multi_turn_environment_is_scored_however_it_ends(table, own_limit, keys, script, truncated):
    played = table(adapted(Again, correct, max_turns=own_limit), script, **keys)
    rollout = await played.rollout()
    assert (rollout.reward, rollout.calls, rollout.truncated) == (1.0, 3, truncated)
    assert [message["content"] for message in played.body.messages(0)] == ["Say a.", "x", "again", "y", "again", "a"]


async def test_a_first_prompt_that_is_too_long_is_not_scored(table):
    assert (await table(adapted(Again, correct), [PromptTooLongError("no room")]).failure()).kind == "too_long"


async def test_tools_are_called_and_their_errors_counted(table):
    def halve(number: int) -> float:
        """Halve a number."""
        return number / 2

    calls = [tool_call("halve", {"number": 8}), tool_call("halve", "{"), tool_call("halve", {"number": "x"})]
    played = table(adapted(vf.ToolEnv, correct, tools=[halve]), [*calls, tool_call("double", {}), "a"])
    rollout = await played.rollout()
    assert (rollout.reward, rollout.calls, rollout.tool_errors, rollout.components["halve_calls"]) == (1.0, 5, 3, 3)
    assert played.servers.requests[0]["tools"][0]["function"]["description"] == "Halve a number."
    assert played.servers.requests[1]["messages"][-1] == {
        "role": "tool",
        "content": "4.0",
        "tool_call_id": "call-halve",
    }


async def test_each_rollout_of_a_stateful_tool_environment_has_its_own_state_and_its_own_thread(table):
    everyone = threading.Barrier(6, timeout=30)

    def store(item: str, shelf: list) -> str:
        """Store an item."""
        shelf.append(everyone.wait())
        return item

    class Shelves(vf.StatefulToolEnv):
        async def setup_state(self, state):
            state["shelf"] = []
            if not self.tool_map:
                self.add_tool(store, args_to_skip=["shelf"])
                state["tool_defs"] = self.tool_defs

        def update_tool_args(self, tool_name, tool_args, messages, state, **_):
            return {**tool_args, "shelf": state["shelf"]}

    def shelved(state):
        everyone.wait()
        return sum(state["shelf"])

    rollouts = await table(adapted(Shelves, shelved), [tool_call("store", {"item": "x"}), "done"]).rollouts(size=6)
    assert sorted(rollout.reward for rollout in rollouts) == list(range(6))


async def test_each_member_of_a_group_of_environments_keeps_its_rubric(table):
    def rank(completions) -> list[float]:
        return list(range(len(completions)))

    def member(rubric):
        return vf.SingleTurnEnv(dataset=Dataset.from_list([{"question": "?", "answer": "a"}]), rubric=rubric)

    members = [member(vf.Rubric([correct], [2.0])), member(vf.Rubric([correct, rank], [0.5, 1.0]))]
    played = table(VerifiersEnvironment(vf.EnvGroup(members, env_names=["alone", "ranked"])))
    assert [rollout.reward for rollout in await played.rollouts(0, size=3)] == [2, 2, 2]
    assert played.scored.reward_weights == {"correct": 2}
    assert [rollout.reward for rollout in await played.rollouts(1, size=3)] == [0.5, 1.5, 2.5]
    assert played.scored.reward_weights == {"correct": 0.5, "rank": 1}


@pytest.mark.parametrize(
    ("trouble", "kind"),
    [
        (None, None),
        ("hang", "timeout"),
        (TimeoutError(), "timeout"),
        (vf.InfraError("down"), "error"),
        (OSError(), "error"),
    ],
)
async def test_hooks_run_once_however_a_rollout_ends(table, trouble, kind):
    ran = []

    class Tidy(vf.Rubric):
        @vf.cleanup
        async def after_scoring(self, state):
            ran.append(f"rubric frees {state['sandbox']}")

    class Sandboxed(Again):
        async def setup_state(self, state):
            state["sandbox"] = "box"

        async def env_response(self, messages, state, **_):
            if isinstance(trouble, Exception):
                raise trouble
            if trouble:
                await asyncio.Event().wait()
            return await super().env_response(messages, state)

        @vf.cleanup
        async def after_rollout(self, state):
            await asyncio.sleep(0.01)
            ran.append(f"env frees {state['sandbox']}")

        @vf.teardown
        async def at_the_end(self):
            ran.append("teardown")

    env = adapted(Sandboxed, max_turns=2, rubric=Tidy(funcs=[lambda: ran.append("scored") or 1]))
    outcome = await table(env, rollout_timeout_s=2 if trouble == "hang" else 60).play()
    await env.close()
    assert getattr(outcome, "kind", None) == kind
    assert ran == ["env frees box", *([] if trouble else ["scored"]), "rubric frees box", "teardown"]


async def test_the_state_has_the_step_from_its_setup_on():
    class Hinting(vf.SingleTurnEnv):
        async def setup_state(self, state):
            state["seen"] = state["policy_step"] + 100 * state["is_evaluation"]
            return state

    env = adapted(Hinting, lambda state: state["seen"])
    assert (await play(env, env.examples(False)[0], "a")).reward == 7
