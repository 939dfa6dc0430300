"""Finds the recorded calls' tokens in the one sequence that TRL's `rollout_func` returns for a rollout."""

from collections import defaultdict
from collections.abc import Sequence

from contracts.records import Call, unpack_floats, unpack_ids
from orchestrator.worker.envs.notices import warn_once

_SAME_LOGPROB = 1e-4


def loss_masks(
    calls: Sequence[Call], ids: Sequence[int], logprobs: Sequence[float | None] | None, mask: Sequence[int]
) -> dict[int, list[int]]:
    """For each call, which of its tokens were returned unmasked. A call that was left out, a rejected try, has none.

    A token is known by its id and its log-probability together, so the environment's text is not taken for a call's.
    """
    sampled = [list(zip(unpack_ids(c.completion_ids), unpack_floats(c.logprobs), strict=True)) for c in calls]
    masks = {index: [0] * len(tokens) for index, tokens in enumerate(sampled)}
    placed = [0] * len(calls)  # how far each call has been found
    places: dict[int, list[tuple[int, int]]] = defaultdict(list)  # of each id
    for index, tokens in enumerate(sampled):
        for offset, (token, _) in enumerate(tokens):
            places[token].append((index, offset))

    def run_length(index: int, offset: int, position: int) -> int:
        length = 0
        while offset + length < len(sampled[index]) and position + length < len(ids) and mask[position + length]:
            (token, logprob), given = sampled[index][offset + length], logprobs and logprobs[position + length]
            if token != ids[position + length] or (isinstance(given, float) and abs(given - logprob) > _SAME_LOGPROB):
                break
            length += 1
        return length

    position = foreign = 0
    while position < len(ids):
        if not mask[position]:
            position += 1
            continue
        # Anywhere in a call, since the function may have masked or cut any part. The longest run, then the earliest.
        starts = [(index, offset) for index, offset in places[ids[position]] if offset >= placed[index]]
        runs = ((run_length(index, offset, position), index, offset) for index, offset in starts)
        length, index, offset = max(runs, key=lambda run: run[0], default=(0, 0, 0))
        if length:
            masks[index][offset : offset + length] = [1] * length
            placed[index] = offset + length
        foreign += not length
        position += length or 1
    if foreign and not any(placed):
        raise ValueError(
            "rollout_func returned tokens that the policy did not sample, or changed their log-probabilities. "
            "Generate through the trainer that it is given, and return the ids and log-probabilities that come back."
        )
    if foreign:
        warn_once("rollout_func returns tokens that the policy did not sample, and no env_mask for them: not trained")
    return masks
