"""From logits to tokens and their log-probabilities."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5


class Distribution(NamedTuple):
    """How logits become probabilities. The reported log-probabilities are those of the result."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    bias: tuple[tuple[int, float], ...] = ()
    banned: frozenset[int] = frozenset()


class TokenLogprobs(NamedTuple):
    id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, if they were asked for
    rank: int | None = None  # of prompt tokens only; 1 is the likeliest


class Draw(NamedTuple):
    row: int  # of the logits
    uniform: float  # from the sequence's own generator, so that a seeded one doesn't depend on its neighbours
    top: int


def sample(logits: Tensor, distribution: Distribution, draws: list[Draw]) -> list[TokenLogprobs]:
    """A token for each draw. A row is normalised once, however many sequences draw from it."""
    uniforms: dict[int, list[float]] = {}
    columns = []
    for draw in draws:
        columns.append(len(uniforms.setdefault(draw.row, [])))
        uniforms[draw.row].append(draw.uniform)
    width = max(columns) + 1
    logprobs = _logprobs(logits[list(uniforms)].float(), distribution)
    if distribution.temperature < _GREEDY_BELOW:
        chosen = logprobs.argmax(-1, keepdim=True).expand(-1, width)
    else:
        # In float32 the sum would round away the rarest tokens' chance.
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        points = cumulative.new_tensor([row + [0.0] * (width - len(row)) for row in uniforms.values()])
        chosen = torch.searchsorted(cumulative, points * cumulative[:, -1:], right=True)
        chosen.clamp_(max=logprobs.shape[-1] - 1)  # reached only by rows of NaN
    top = _top(logprobs, max(draw.top for draw in draws))
    rows = dict(
        zip(uniforms, zip(chosen.tolist(), logprobs.gather(-1, chosen).tolist(), top, strict=True), strict=True)
    )
    scored = []
    for draw, column in zip(draws, columns, strict=True):
        ids, values, likeliest = rows[draw.row]
        scored.append(TokenLogprobs(ids[column], values[column], likeliest[: draw.top]))
    return scored


def score(logits: Tensor, ids: list[int], top: int) -> list[TokenLogprobs]:
    """How likely the model finds given tokens, one for each row, at temperature 1."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    given = logprobs.gather(-1, torch.tensor(ids, device=logits.device)[:, None])
    ranks = (logprobs >= given).sum(-1, dtype=torch.int32)
    return [
        TokenLogprobs(*row) for row in zip(ids, given[:, 0].tolist(), _top(logprobs, top), ranks.tolist(), strict=True)
    ]


def _logprobs(logits: Tensor, distribution: Distribution) -> Tensor:
    """Overwrites `logits`."""
    temperature, top_k, top_p, bias, banned = distribution
    if bias:
        logits[:, [token for token, _ in bias]] += logits.new_tensor([value for _, value in bias])
    if banned:
        logits[:, list(banned)] = -math.inf
    if temperature < _GREEDY_BELOW:
        return logits.log_softmax(-1)
    if temperature != 1:
        logits /= temperature
    if 0 < top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        ascending, order = logits.sort(-1)
        tail = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        tail[:, -1] = False
        logits.scatter_(-1, order, ascending.masked_fill_(tail, -math.inf))
    return logits.log_softmax(-1)


def _top(logprobs: Tensor, count: int) -> list[list[tuple[int, float]]]:
    if not count:
        return [[] for _ in range(len(logprobs))]
    values, ids = logprobs.topk(min(count, logprobs.shape[-1]))
    return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
