"""Agents with one tool, on Anthropic's client and on the OpenAI Agents SDK."""

import agents
import anthropic
import openai

from inflight_rl.env import Env


async def on_anthropic(task, endpoint):
    messages, tools = [{"role": "user", "content": task}], [{"name": "add", "input_schema": {"type": "object"}}]
    async with anthropic.AsyncAnthropic(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key) as client:
        while True:
            async with client.messages.stream(model="any", max_tokens=99, messages=messages, tools=tools) as stream:
                said = (await stream.get_final_message()).content
            if not (uses := [block for block in said if block.type == "tool_use"]):
                return
            results = [{"type": "tool_result", "tool_use_id": use.id, "content": "15"} for use in uses]
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": results}]


async def on_openai_agents(task, endpoint):
    @agents.function_tool
    def add(n: int) -> int:
        return 15

    settings = agents.RunConfig(tracing_disabled=True, tool_not_found_behavior="return_error_to_model")
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        agent = agents.Agent("tallier", tools=[add], model=agents.OpenAIResponsesModel("any", client))
        await agents.Runner.run(agent, task, run_config=settings)


def load_environment(sdk):
    async def rollout(example, policy):
        await {"anthropic": on_anthropic, "openai-agents": on_openai_agents}[sdk]("tally", await policy.endpoint())

    return Env(["tally"] * 4, rollout=rollout, rewards={"a": lambda reply: float(reply == "a")})
