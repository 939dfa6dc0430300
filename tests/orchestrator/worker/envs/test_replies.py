"""Every kind of environment gets a reply's parts, and none can shape how it is sampled."""

import httpx
import pytest
import verifiers as vf
from datasets import Dataset

from inflight_rl.env import Env
from orchestrator.worker.envs import discovery
from orchestrator.worker.envs.verifiers.adapter import VerifiersEnvironment
from testkit.workers import cut_off

pytestmark = [pytest.mark.anyio, pytest.mark.quick]
HELLO = [{"role": "user", "content": "hello"}]
LOOK = {"name": "look", "description": "Have a look.", "parameters": {"type": "object", "properties": {}}}
STRICT = {"type": "function", "function": {**LOOK, "strict": True}, "strict": True}
WISHES = {
    "temperature": 0.1,
    "repetition_penalty": 2.0,
    "min_tokens": 2,
    "logit_bias": {"1": 5},
    "allowed_token_ids": [1],
    "structured_outputs": {"regex": "a"},
    "response_format": {"type": "json_object"},
    "tool_choice": "required",
    "chat_template_kwargs": {"enable_thinking": False},
}


async def rewards_of_a_thinker(table, env, right):
    """Of the right answer in thinking that is cut off, that just ends, that ends in no answer, and after it."""
    rewards = []
    for reply in (cut_off(right), right, f"{right}</think>No idea.", f"Hm.</think>{right}"):
        played = table(env, lambda request, reply=reply: reply)
        played.servers.opened_thinking = "<think>\n"
        rewards.append((await played.rollout()).reward)
    return rewards


async def test_qa_grades_only_what_follows_the_thinking(table, tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\n5 + 7?,12\n")
    env = discovery.load("qa", {"path": str(tmp_path / "q.csv"), "grader": "number"})
    assert await rewards_of_a_thinker(table, env, r"\boxed{12}") == [0, 0, 0, 1]


@pytest.mark.parametrize(("name", "form"), [("math-problems", "\\boxed{{{}}}"), ("larger-number", "{}")])
async def test_a_shipped_environment_grades_only_what_follows_the_thinking(table, name, form):
    env = discovery.load(name, {"train": 1, "held_out": 1})
    assert await rewards_of_a_thinker(table, env, form.format(env.examples(False)[0]["answer"])) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda content: "12" in content, [0, 0, 0, 1]),
        (lambda reply: "12" in reply, [0, 0, 1, 1]),
        (lambda reasoning: reasoning == "12", [1, 1, 1, 0]),
        (lambda finish_reason: finish_reason == "length", [1, 0, 0, 0]),
        (lambda completions, content: ["12" in each for each in content], [0, 0, 0, 1]),
        (lambda completions: [each == "<think>\nHm.</think>12" for each in completions], [0, 0, 0, 1]),
    ],
)
async def test_a_plain_reward_gets_the_part_that_it_names(table, reward, expected):
    assert await rewards_of_a_thinker(table, Env(["5 + 7?"], rewards=reward), "12") == expected


async def test_a_column_keeps_its_name_from_a_part(table):
    env = Env([{"prompt": "?", "reasoning": "mine"}], rewards=lambda reasoning: reasoning == "mine")
    assert await rewards_of_a_thinker(table, env, "12") == [1, 1, 1, 1]


def plain():
    async def rollout(example, policy):
        await policy.chat(HELLO, tools=[STRICT])

    return Env(["?"], rollout=rollout, rewards=lambda: 1)


def agent(route, **body):
    async def rollout(example, policy):
        endpoint = await policy.endpoint()
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {endpoint.api_key}"}, trust_env=False) as http:
            (await http.post(endpoint.base_url + route, json=body | WISHES)).raise_for_status()

    return Env(["?"], rollout=rollout, rewards=lambda: 1)


def verifiers():
    def look() -> str:
        """Have a look."""

    rows, rubric = Dataset.from_list([{"prompt": HELLO, "answer": ""}]), vf.Rubric([lambda completion: 1.0])
    env = vf.ToolEnv(dataset=rows, tools=[look], rubric=rubric, sampling_args={"temperature": 0, "extra_body": WISHES})
    assert env.tool_defs[0].strict
    return VerifiersEnvironment(env)


@pytest.mark.parametrize(
    "make",
    [
        lambda: agent("/chat/completions", messages=HELLO, tools=[STRICT]),
        lambda: agent("/responses", input="hello", tools=[{"type": "function", **LOOK, "strict": True}]),
        verifiers,
    ],
    ids=["chat", "responses", "verifiers"],
)
async def test_no_environment_shapes_sampling(table, make):
    expected, played = table(plain()), table(make())
    await expected.rollout()
    await played.rollout()
    [request], [usual] = played.servers.requests, expected.servers.requests
    assert usual.pop("tools") == [{"type": "function", "function": LOOK}]
    assert [(tool.keys(), tool["function"].keys()) for tool in request.pop("tools")] == [
        ({"type", "function"}, LOOK.keys())
    ]
    assert request == usual
