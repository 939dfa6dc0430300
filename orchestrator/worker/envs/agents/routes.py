"""OpenAI's requests, answered by a policy."""

from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from orchestrator.worker.envs.agents import completions, responses
from orchestrator.worker.envs.agents.protocol import Json
from orchestrator.worker.envs.interface import Policy
from orchestrator.worker.envs.notices import warn_once


class Route(NamedTuple):
    answer: Callable[[Policy, Json], Awaitable[Json]]
    chunks: Callable[[Json, Json], Iterator[Json | str]]  # of a whole reply and its request


ROUTES = {
    "/chat/completions": Route(completions.chat, completions.chunks),
    "/completions": Route(completions.complete, completions.chunks),
    "/responses": Route(responses.respond, responses.chunks),
}

# The trainer's probabilities match the server's only if these are left to the config.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "use_beam_search", "chat_template_kwargs", "reasoning_effort"),
    *("logit_bias", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("allowed_token_ids", "bad_words", "structured_outputs"),
)
_LENGTH = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "ignore_eos", "stop_token_ids")


async def answer(policy: Policy, path: str, body: Json) -> Json:
    """The whole reply to a POST. `path` is a key of `ROUTES`."""
    for name in (*_SAMPLING, *_LENGTH):
        if body.get(name) is not None:
            warn_once(f"the agent's own {name} is not used: the config's sampling decides")
    text = body.get("text")
    form = text.get("format") if isinstance(text, dict) else body.get("response_format")
    if form not in (None, {"type": "text"}) or body.get("tool_choice") not in (None, "auto", "none"):
        warn_once("the agent forces a format or a tool call. That would bias the gradient, so the model samples freely")
    return await ROUTES[path].answer(policy, body)
