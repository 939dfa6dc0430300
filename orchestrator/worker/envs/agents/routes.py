"""Each agent protocol's route, and the one way from a request in any of them to the policy."""

import asyncio

from orchestrator.worker.envs.agents.completions import ChatCompletions, Completions
from orchestrator.worker.envs.agents.messages import Messages
from orchestrator.worker.envs.agents.protocol import AgentProtocol, CallRequest, Json, RequestError
from orchestrator.worker.envs.agents.responses import Responses
from orchestrator.worker.envs.interface import Policy, Reply
from orchestrator.worker.envs.notices import warn_once

PROTOCOLS: dict[str, type[AgentProtocol]] = {
    "/chat/completions": ChatCompletions,
    "/completions": Completions,
    "/responses": Responses,
    "/messages": Messages,
}
COUNT_TOKENS = "/messages/count_tokens"

# The trainer's probabilities match the server's only if these are left to the config.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "use_beam_search", "chat_template_kwargs", "reasoning_effort"),
    *("logit_bias", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("allowed_token_ids", "bad_words", "structured_outputs"),
)
_LENGTH = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "ignore_eos", "stop_token_ids")


def protocol_at(path: str) -> type[AgentProtocol]:
    """Whose words an error has."""
    return Messages if "/messages" in path else AgentProtocol


async def count_tokens(policy: Policy, body: Json) -> Json:
    [call] = Messages(policy, body).calls()
    if (tokens := await policy.count_tokens(call.messages, tools=call.tools)) is None:
        raise RequestError("The model's server does not count these messages' tokens.")
    return {"input_tokens": tokens}


async def answer(translation: AgentProtocol) -> Json:
    """The whole response."""
    _warn_of_unused(translation.body)
    replies = await asyncio.gather(*(_call(translation.policy, call) for call in translation.calls()))
    return translation.response(replies)


async def _call(policy: Policy, call: CallRequest) -> Reply:
    if call.prompt is None:
        return await policy.chat(call.messages, tools=call.tools, stop=call.stop)
    return await policy.complete(call.prompt, stop=call.stop)


def _warn_of_unused(body: Json) -> None:
    for name in (*_SAMPLING, *_LENGTH):
        if body.get(name) is not None:
            warn_once(f"the agent's own {name} is not used: the config's sampling decides")
    text = body.get("text") or body.get("output_config")
    form = text.get("format") if isinstance(text, dict) else body.get("response_format")
    choice = body.get("tool_choice")
    choice = choice.get("type") if isinstance(choice, dict) else choice
    if form not in (None, {"type": "text"}) or choice not in (None, "auto", "none"):
        warn_once("the agent forces a format or a tool call. That would bias the gradient, so the model samples freely")
