"""Whether a stored group makes sense. A checksum shows only that it is what somebody wrote."""

import math

from contracts.records import ID_BYTES, Body, Call, Candidates, EncodedGroup
from contracts.store.checked_json import MALFORMED


def find_defect(encoded: EncodedGroup, transcripts: bool) -> str | None:
    """What is wrong with its calls, and perhaps its `transcripts`, in words that follow "a group"."""
    rollouts = encoded.group.rollouts
    try:
        body = encoded.decode_body()
        for index in range(len(body.transcripts) if transcripts else 0):
            body.messages(index)
    except MALFORMED as error:
        return f"whose calls or transcripts can't be decoded ({error})"
    if not rollouts or len(body.transcripts) != len(rollouts):
        return f"with {len(rollouts)} rollouts and {len(body.transcripts)} transcripts"
    return _defect_of_calls(body, len(rollouts))


def _defect_of_calls(body: Body, rollouts: int) -> str | None:
    lengths: list[int] = []  # of each call's prompt and completion
    for index, call in enumerate(body.calls):
        if not 0 <= call.rollout < rollouts:
            return f"with a call of rollout {call.rollout}, which it doesn't have"
        if call.parent is not None and not 0 <= call.parent < index:
            return f"whose call {index} builds on call {call.parent}, which doesn't come before it"
        if not 0 <= call.shared <= (0 if call.parent is None else lengths[call.parent]):
            return f"whose call {index} shares {call.shared} tokens with a call that doesn't have them"
        if len(call.prompt_tail) % ID_BYTES or len(call.completion_ids) % ID_BYTES:
            return f"whose call {index} ends in part of a token id"
        if not _lengths_agree(call):
            return "with a call whose log-probabilities or mask don't match its sampled tokens"
        if call.candidates and not _candidates_agree(call.candidates, call):
            return f"whose call {index} has candidates that don't match its sampled tokens"
        if not all(digest in body.images for digest in call.images):
            return f"whose call {index} names an image that it doesn't hold"
        if not 0 < call.temperature < math.inf:
            return f"whose call {index} has a temperature of {call.temperature}"
        lengths.append(call.shared + (len(call.prompt_tail) + len(call.completion_ids)) // ID_BYTES)
    for index, (call, table) in enumerate(zip(body.calls, body.routed_experts(), strict=True)):
        if (own := call.experts) and (own.width not in (1, 2, 4) or len(table) != (lengths[index] - 1) * own.row_bytes):
            return f"whose call {index} has routed experts that don't match its tokens"
    return None


def _lengths_agree(call: Call) -> bool:
    size = len(call.completion_ids)
    teacher = size if call.teacher_logprobs is None else len(call.teacher_logprobs)
    mask = size if call.loss_mask is None else len(call.loss_mask) * ID_BYTES
    return size == len(call.logprobs) == teacher == mask


def _candidates_agree(candidates: Candidates, call: Call) -> bool:
    counts = candidates.counts
    whole = sum(counts) * ID_BYTES == len(candidates.ids) == len(candidates.logprobs)
    return whole and len(counts) * ID_BYTES == len(call.completion_ids) and 0 not in counts
