"""An agent that knows only the `openai` client, and has one tool."""

from openai import AsyncOpenAI

from inflight_rl.env import Env

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


async def rollout(example, policy):
    endpoint, messages = await policy.endpoint(), list(example["prompt"])
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(3):
            completion = await client.chat.completions.create(model=endpoint.model, messages=messages, tools=[ADD])
            messages.append(said := completion.choices[0].message)
            if not said.tool_calls:
                break
            messages += [{"role": "tool", "tool_call_id": call.id, "content": "15"} for call in said.tool_calls]


def load_environment():
    return Env(examples=[{"prompt": "tally"}] * 4, rollout=rollout, rewards={"a": lambda reply: float(reply == "a")})
