"""Asks a server for the tokens that it chose among, and reads them from its reply.

vLLM's own sampling mask comes only from a route that parses no tool calls, and makes it refuse greedy requests. So they
come as top log-probabilities, in which a token that was cut has none.
"""

import math
from typing import Any

from contracts.limits import ROOM_FOR_TIES
from contracts.records import Candidates, pack_floats, pack_ids
from orchestrator.protocol.messages import Sampling
from orchestrator.protocol.replies import IMPOSSIBLE, Logprobs
from orchestrator.worker.calls.routing import CallError

_ROUNDING = 1e-3


def candidate_fields(sampling: Sampling, likeliest: int, *, chat: bool) -> dict[str, Any]:
    """What a request needs, for all that `sampling` keeps, or else for so many of the `likeliest` tokens."""
    if not (sampling.top_k or likeliest):
        return {}
    # vLLM's chat route lists the sampled token first, and cuts the list after that.
    count = sampling.top_k + ROOM_FOR_TIES if sampling.top_k else likeliest + 1
    return {"top_logprobs" if chat else "logprobs": count, "return_tokens_as_token_ids": True}


def read_candidates(ids: list[int], logprobs: Logprobs, sampling: Sampling, likeliest: int) -> Candidates:
    listed = logprobs.alternatives()
    if len(listed) != len(ids) or not all(listed):
        raise CallError("the server gave no top_logprobs, which sampling.top_k and score centering need. Use vLLM.")
    rows = []
    for sampled, logprob, spelled in zip(ids, logprobs.values(), listed, strict=True):
        possible = {_token_id(text): value for text, value in spelled.items() if value > IMPOSSIBLE}
        ranked = sorted((possible | {sampled: logprob}).items(), key=lambda pair: (-pair[1], pair[0]))
        if sampling.top_k:
            _check_kept([value for _, value in ranked], sampling.top_k)
        rows.append(ranked if sampling.top_k else ranked[:likeliest])
    return Candidates(
        counts=bytes(map(len, rows)),
        ids=pack_ids(token for row in rows for token, _ in row),
        logprobs=pack_floats([value for row in rows for _, value in row]),
        exhaustive=bool(sampling.top_k),
    )


def _token_id(text: str) -> int:
    kind, _, number = text.partition(":")
    if kind != "token_id" or not number.isdecimal():
        raise CallError("the server spelled its top_logprobs, despite return_tokens_as_token_ids. Use vLLM.")
    return int(number)


def _check_kept(descending: list[float], top_k: int) -> None:
    """Only ties may follow the kth, and only ties that fill the whole list may be missing from it."""
    tied = descending[top_k - 1 :]
    mass, is_full = sum(map(math.exp, descending)), len(descending) >= top_k + ROOM_FOR_TIES
    if (tied and tied[0] - tied[-1] > _ROUNDING) or (not is_full and abs(mass - 1) > _ROUNDING):
        raise CallError(
            f"with top_k = {top_k}, the server listed {len(descending)} tokens that have {mass:.1%} of the "
            "probability, so its log-probabilities are not those that it sampled from. "
            "Start vLLM with --logprobs-mode processed_logprobs."
        )
