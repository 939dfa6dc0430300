"""From ended rollouts to what the orchestrator gets: finite rewards, summaries, and a body of bytes."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from contracts.records import ID_BYTES, Body, Call, Message, Rollout, link_calls
from inflight_common.secrets import redact_transcript
from orchestrator.protocol.messages import Load, RunRollout, ScoredGroup
from orchestrator.worker.calls.conversations import encode_conversations, stored_json
from orchestrator.worker.calls.policy import RecordingPolicy
from orchestrator.worker.envs.interface import DeadlineError, Environment, Episode, Example, RoleScores, Score
from orchestrator.worker.envs.rewards import finite, of_role
from orchestrator.worker.tasks import Tasks

_FIRST_BACKOFF_S = 0.25
_ANSWER_CHARACTERS = 1000


@dataclass(slots=True)
class EndedRollout:
    """A rollout that has ended."""

    job: RunRollout
    episode: Episode
    policy: RecordingPolicy
    started_at: float
    duration_s: float
    score: Score | None = None
    role_scores: dict[str, Score] = field(default_factory=dict)  # `score` is then their mean
    teaching: asyncio.Task[None] | None = None  # fills in its calls' `teacher_logprobs`
    scores_alone: bool = False
    released: bool = False
    timed_out: bool = False  # and its score, once it has one, is the penalty for that
    left_out: str | None = None  # why an evaluation has no score for it

    @property
    def needs_scoring(self) -> bool:
        return self.score is None and not (self.timed_out or self.left_out)


class _Player(NamedTuple):
    """What is stored as one rollout: a whole episode, or one of its roles."""

    played: EndedRollout
    name: str
    policy: RecordingPolicy

    @property
    def messages(self) -> list[Message]:
        is_alone = not self.name and len(self.played.policy.players) == 1
        return self.played.episode.messages if is_alone else self.policy.own_transcript


class Scorer:
    def __init__(self, env: Environment, settings: Load, tasks: Tasks) -> None:
        self._env = env
        self._settings = settings
        self._tasks = tasks
        self._metric = settings.eval_metric or env.eval_metric
        limit = settings.max_concurrent_scoring
        self._place: AbstractAsyncContextManager[Any] = asyncio.Semaphore(limit) if limit else nullcontext()

    async def score(
        self, example: Example, played: Sequence[EndedRollout], on_retry: Callable[[Exception], None]
    ) -> None:
        """Scoring is tried again before anything is generated again: a judge that failed may well answer now."""
        timed_out = False
        for attempt in range(self._settings.scoring_retries + 1):
            try:
                return await self._attempt(example, played)
            except Exception as error:
                late = isinstance(error, DeadlineError)
                if late and len(played) == 1 and self.penalise(played[0]):  # in a group, nobody knows whose it was
                    return None
                # Late twice, it is the answer that sends the grader into endless work.
                if attempt == self._settings.scoring_retries or (late and timed_out):
                    raise
                timed_out |= late
                on_retry(error)
            await asyncio.sleep(_FIRST_BACKOFF_S * 2**attempt)
        return None

    def penalise(self, played: EndedRollout) -> bool:
        """Give a rollout that timed out the reward that its environment names for that, if there is one."""
        penalty = self._settings.timeout_reward
        if penalty is None or not played.policy.players or (played.job.evaluation and self._metric):
            return False
        played.score, played.timed_out = Score(penalty), True
        return True

    async def _attempt(self, example: Example, played: Sequence[EndedRollout]) -> None:
        async with self._place:
            scoring = self._env.score(example, [each.episode for each in played])
            scores = await self._tasks.within(self._settings.scoring_timeout_s, "scoring_timeout_s", scoring)
        if len(scores) != len(played):
            raise ValueError(f"the environment gave {len(scores)} scores to {len(played)} rollouts")
        checked = list(map(self._of_players, played, scores))
        for each, (score, role_scores) in zip(played, checked, strict=True):
            each.score, each.role_scores = score, role_scores

    def _of_players(self, played: EndedRollout, given: Score | RoleScores) -> tuple[Score, dict[str, Score]]:
        if not isinstance(given, Mapping):
            return self._checked(given, played.job.evaluation), {}
        scores = {name: self._checked(of_role(given, name), played.job.evaluation) for name in played.policy.players}
        return Score(fmean(score.reward for score in scores.values())), scores

    def _checked(self, score: Score, evaluation: bool) -> Score:
        numbers = {str(name): finite(value) for name, value in score.components.items()}
        components = {name: number for name, number in numbers.items() if number is not None}  # JSON has no NaN
        if (reward := finite(score.reward)) is None:
            raise ValueError(f"the reward is {score.reward!r}, not a finite number")
        if evaluation and self._metric:
            if self._metric not in components:
                raise ValueError(f'eval_metric "{self._metric}" is none of the reward components {sorted(components)}')
            reward = components[self._metric]
        return Score(reward, components)


def encode_group(
    group_id: int,
    example_id: int | str,
    answer: object,
    played: Sequence[EndedRollout],
    reward_weights: Mapping[str, float],
) -> ScoredGroup:
    players = [_Player(each, *player) for each in played for player in each.policy.players.items()]
    calls = link_calls([call for position, each in enumerate(players) for call in _stored_calls(each, position)])
    penalised = any(each.timed_out for each in played)
    images = {url: image for each in players for url, image in each.policy.images.by_url.items()}
    said = [(each.policy.chats, each.messages) for each in players]
    transcripts = stored_json([messages for _, messages in said], images)
    conversations, options = encode_conversations(said, images)
    return ScoredGroup(
        group_id=group_id,
        example_id=example_id,
        rollouts=list(map(_summary, players)),
        reward_weights={} if penalised else dict(reward_weights),  # a penalty is no sum of components
        answer=_answer_text(answer),
        tokens=sum(len(call.prompt_tail) + len(call.completion_ids) for call in calls) // ID_BYTES,
        body=msgspec.msgpack.encode(
            Body(
                calls=calls,
                transcripts=transcripts,
                conversations=conversations,
                options=options,
                images=dict(images.values()),
            )
        ),
    )


def _answer_text(answer: object) -> str | None:
    """An environment may keep anything as its answer, and showing it must never fail the group."""
    if answer is None:
        return None
    try:
        text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError):  # keys that are not text, or a cycle
        text = repr(answer)
    text = redact_transcript(text).encode(errors="replace").decode()  # half a surrogate pair can't be sent
    return (text if len(text) <= _ANSWER_CHARACTERS else text[: _ANSWER_CHARACTERS - 1] + "…") or None


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _stored_calls(player: _Player, position: int) -> list[Call]:
    masks = {} if player.name else player.played.episode.loss_masks
    return [
        msgspec.structs.replace(
            call, rollout=position, loss_mask=None if all(masks.get(index, ())) else bytes(masks[index])
        )
        for index, call in enumerate(player.policy.calls)
    ]


def _summary(player: _Player) -> Rollout:
    played, name, policy = player
    calls, players = policy.calls, list(played.policy.players)
    score = played.role_scores.get(name, played.score)
    assert score is not None
    cut_short = policy.cut_short or any(call.finish_reason == "length" for call in calls)
    return Rollout(
        reward=score.reward,
        components=score.components,
        role=name.partition("#")[0] or None,
        episode=played.job.index,
        start_version=min(call.version for call in calls),
        end_version=max(call.end_version for call in calls),
        calls=len(calls),
        prompt_tokens=policy.usage.prompt_tokens,
        completion_tokens=policy.usage.completion_tokens,
        truncated=played.episode.truncated or name in played.episode.truncated_players or cut_short,
        timed_out=played.timed_out,
        tool_errors=played.episode.tool_errors if name == players[0] else 0,
        started_at=played.started_at,
        duration_s=played.duration_s,
        generation_s=policy.generation_s,
    )
