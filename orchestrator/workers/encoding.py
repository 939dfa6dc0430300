"""From scored episodes to what the orchestrator gets: summaries, and a body of bytes."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from contracts.records import ID_BYTES, Body, Call, Rollout, link_calls
from orchestrator.envs.interface import Episode, Score
from orchestrator.workers.messages import Run, Scored
from orchestrator.workers.policy import RecordingPolicy


@dataclass(slots=True)
class Played:
    """A rollout that has ended."""

    job: Run
    episode: Episode
    policy: RecordingPolicy
    started_at: float
    duration_s: float
    score: Score | None = None
    teaching: asyncio.Task[None] | None = None  # fills in its calls' `teacher_logprobs`
    released: bool = False
    timed_out: bool = False  # and its score is the penalty for that


def encode_group(
    group_id: int, example_id: int | str, played: Sequence[Played], reward_weights: Mapping[str, float]
) -> Scored:
    calls = link_calls([call for each in played for call in _masked_calls(each)])
    timeouts = sum(each.timed_out for each in played)
    transcripts = [msgspec.json.encode(each.episode.messages, enc_hook=repr) for each in played]
    return Scored(
        group_id=group_id,
        example_id=example_id,
        rollouts=[_summary(each) for each in played],
        reward_weights={} if timeouts else dict(reward_weights),  # a penalty is no sum of components
        timeouts=timeouts,
        tokens=sum(len(call.prompt_tail) + len(call.completion_ids) for call in calls) // ID_BYTES,
        body=msgspec.msgpack.encode(Body(calls=calls, transcripts=transcripts)),
    )


def _masked_calls(played: Played) -> list[Call]:
    masks = played.episode.loss_masks
    return [
        call if all(masks.get(index, ())) else msgspec.structs.replace(call, loss_mask=bytes(masks[index]))
        for index, call in enumerate(played.policy.calls)
    ]


def _summary(played: Played) -> Rollout:
    assert played.score is not None
    policy, calls = played.policy, played.policy.calls
    cut_short = policy.cut_short or any(call.finish_reason == "length" for call in calls)
    return Rollout(
        reward=played.score.reward,
        components=played.score.components,
        start_version=min((call.version for call in calls), default=played.job.min_version),
        end_version=max((call.end_version for call in calls), default=played.job.min_version),
        calls=len(calls),
        prompt_tokens=policy.usage.prompt_tokens,
        completion_tokens=policy.usage.completion_tokens,
        truncated=played.episode.truncated or cut_short,
        tool_errors=played.episode.tool_errors,
        started_at=played.started_at,
        duration_s=played.duration_s,
        generation_s=policy.generation_s,
    )
