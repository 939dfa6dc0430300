"""A worker's groups, from their first rollout until they are scored and encoded."""

import asyncio
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inflight_common.errors import ConfigError, leaf_errors
from inflight_common.runtime import clock
from inflight_common.secrets import redact
from orchestrator.protocol import archive
from orchestrator.protocol.activity import WHOLE_GROUP
from orchestrator.protocol.messages import Ended, Failed, FailureKind, Load, Report, RunRollout
from orchestrator.worker.activity import Activity
from orchestrator.worker.calls.policy import RecordingPolicy
from orchestrator.worker.calls.reply_cache import Replies, ReplyCache
from orchestrator.worker.calls.routing import CallError, Router
from orchestrator.worker.calls.teacher import TeacherClient
from orchestrator.worker.envs.interface import (
    DeadlineError,
    Environment,
    Episode,
    Example,
    Examples,
    PromptTooLongError,
    Score,
)
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.scoring import EndedRollout, Scorer, encode_group
from orchestrator.worker.tasks import Tasks
from orchestrator.worker.unreachable import is_unreachable

_SUMMARY_CHARACTERS = 500
_EXCUSING_DELAY = 0.25  # of a late rollout's time: if failing servers took more, it is not to blame


@dataclass
class _Group:
    group_id: int
    evaluation: bool
    example_id: int | str
    tasks: Tasks
    example: Example | None = None
    played: dict[int, EndedRollout] = field(default_factory=dict)
    scorings: dict[int, asyncio.Task[Failed | None]] = field(default_factory=dict)  # of single rollouts
    late: dict[int, Replies] = field(default_factory=dict)  # what the rollouts that timed out were told


class Groups:
    def __init__(
        self,
        env: Environment,
        examples: dict[bool, Examples],
        settings: Load,
        router: Router,
        activity: Activity,
        report: Callable[[Report], None],
        free_slot: Callable[[], None] = lambda: None,
    ) -> None:
        self._env = env
        self._examples = examples  # by whether they are for evaluation
        self._settings = settings
        self._router = router
        self._activity = activity
        self._report, self._free_slot = report, free_slot
        self._open: dict[int, _Group] = {}
        self._user_tasks = Tasks(activity)
        self._scorer = Scorer(env, settings, self._user_tasks)
        teacher = settings.teacher
        self._teacher = TeacherClient(teacher, settings.scoring_timeout_s, settings.loopback) if teacher else None

    def run(self, job: RunRollout) -> None:
        if job.group_id not in self._open:
            self._open[job.group_id] = _Group(job.group_id, job.evaluation, job.example, Tasks(self._activity))
        group = self._open[job.group_id]
        self._forget(group, [job.index])
        self._start(group, job.index, [job.index], self._rollout(group, job))

    def score_alone(self, ended: Ended) -> None:
        """If it can be, without the rest of its group."""
        group, index = self._open.get(ended.group_id), ended.index
        if group and (played := group.played.get(index)) and played.scores_alone:
            group.scorings[index] = group.tasks.start(self._score(group, [played]), (group.group_id, index))

    def score(self, group_id: int) -> None:
        group = self._open[group_id]
        self._start(group, WHOLE_GROUP, sorted(group.played), self._finish(group))

    def drop(self, group_id: int) -> None:
        if group := self._open.pop(group_id, None):
            group.tasks.cancel()
            self._release(group.played.values())

    async def close(self, timeout_s: float) -> None:
        for group_id in list(self._open):
            self.drop(group_id)
        await self._user_tasks.wind_down(timeout_s)

    def _start(self, group: _Group, whose: int, indices: list[int], work: Coroutine[Any, Any, Report]) -> None:
        """Whatever happens in `work`, the orchestrator hears of it."""

        def tell(task: asyncio.Task[Report]) -> None:
            if whose != WHOLE_GROUP:
                self._free_slot()
            if task.cancelled():
                return
            error = task.exception()
            report = self._failure(group, indices, error) if error else task.result()
            if isinstance(report, Failed) and not report.kept:
                self._forget(group, report.indices)
            self._report(report)

        group.tasks.start(work, (group.group_id, whose)).add_done_callback(tell)

    def _forget(self, group: _Group, indices: list[int]) -> None:
        for index in indices:
            if scoring := group.scorings.pop(index, None):
                scoring.cancel()
        self._release([group.played.pop(index) for index in indices if index in group.played])

    async def _rollout(self, group: _Group, job: RunRollout) -> Report:
        if (example := group.example) is None:
            example = self._examples[job.evaluation][job.example]
            if isinstance(named := example.get("example_id"), int | str):
                group.example_id = named
            if excess := self._settings.limits.row_excess(example):
                return self._failure(group, [job.index], PromptTooLongError(f"it {excess}"), "too_long")
            group.example = example
        earlier = group.late.get(job.index)
        cache = ReplyCache(self._router, earlier) if self._settings.cache_replies and not job.evaluation else None
        policy = RecordingPolicy(cache or self._router, self._settings, job, self._env.needs_token_ids)
        played, error = await self._play(example, job, policy)
        group.played[job.index] = played
        if failure := self._verdict(group, played, error):
            if failure.kind != "timeout":
                return failure
            if job.evaluation:
                played.left_out = failure.summary
            elif earlier and policy.players:
                played.timed_out = True
            else:
                if cache and policy.players:
                    group.late[job.index], failure.replies_cached = cache.replies, True
                return failure
        if self._teacher and not job.evaluation:
            calls = [call for player in policy.players.values() for call in player.calls]
            played.teaching = group.tasks.start(self._teacher.grade(calls))
        if not (self._settings.score or job.evaluation):
            played.score = Score(0.0)
        played.scores_alone = played.needs_scoring and not self._env.needs_group(example)
        return Ended(group.group_id, job.index)

    def _verdict(self, group: _Group, played: EndedRollout, error: Exception | None) -> Failed | None:
        """Why a rollout that has ended can't be trained on."""
        policy, indices = played.policy, [played.job.index]
        if isinstance(policy.error, ConfigError):
            return Failed(group_id=group.group_id, indices=indices, kind="config", summary=redact(str(policy.error)))
        if isinstance(policy.limit, PromptTooLongError):
            if not policy.players:
                return self._failure(group, indices, policy.limit, "too_long")
            warn_once("a history outgrew model.max_seq_len. Such rollouts end as truncated, and are scored.")
        if isinstance(error, DeadlineError) and not policy.error:
            if policy.failover.stranded or policy.failover.delayed_s > _EXCUSING_DELAY * played.duration_s:
                return self._failure(group, indices, DeadlineError("it waited for a server"), "no_server")
            if self._scorer.penalise(played):
                return None
        if not (error or policy.players):
            error = policy.limit or CallError("the rollout made no call. Is its agent pointed at its endpoint?")
        error = policy.error or error
        return self._failure(group, indices, error) if error else None

    async def _play(
        self, example: Example, job: RunRollout, policy: RecordingPolicy
    ) -> tuple[EndedRollout, Exception | None]:
        started_at, began, failure = time.time(), clock.now(), None
        try:
            rollout = self._env.rollout(example, policy)
            episode = await self._user_tasks.within(self._settings.rollout_timeout_s, "rollout_timeout_s", rollout)
        except Exception as error:
            episode, failure = Episode(policy.transcript, truncated=True), error
        finally:
            policy.close()
        return EndedRollout(job, episode, policy, started_at, clock.now() - began, released=bool(failure)), failure

    async def _finish(self, group: _Group) -> Report:
        assert group.example is not None
        played = [group.played[index] for index in sorted(group.played)]
        await asyncio.gather(*(each.teaching for each in played if each.teaching))
        if failure := await self._score_the_rest(group, [each for each in played if each.needs_scoring]):
            return failure
        rewards = [score.reward for each in played for score in (each.score, *each.role_scores.values()) if score]
        left_out = [each.left_out for each in played if each.left_out]
        if not rewards:
            summary = left_out[0] if left_out else f"example {group.example_id}: all of its rollouts timed out twice"
            return Failed(group_id=group.group_id, indices=sorted(group.played), kind="timeout", summary=summary)
        played = [each for each in played if not each.left_out]
        for each in played:
            each.score = each.score or Score(min(0.0, *rewards))
        answer, weights = group.example.get("answer"), self._env.weights_of(group.example)
        scored = encode_group(group.group_id, group.example_id, answer, played, weights)
        scored.left_out = left_out
        scored.distill_weight = self._settings.teacher.weight if self._settings.teacher else 0.0
        self._release(self._open.pop(group.group_id).played.values())
        return scored

    async def _score_the_rest(self, group: _Group, unscored: list[EndedRollout]) -> Failed | None:
        assert group.example is not None
        if self._env.needs_group(group.example):
            outcomes = [await self._score(group, unscored)] if unscored else []
        else:
            for each in unscored:
                if _is_due_again(group.scorings.get(each.job.index)):
                    group.scorings[each.job.index] = group.tasks.start(self._score(group, [each]))
            outcomes = [await group.scorings.pop(index) for index in list(group.scorings)]
        if not (failures := [outcome for outcome in outcomes if outcome]):
            return None
        others_were_scored = any(each.score for each in group.played.values())
        penalizes = self._settings.cache_replies and others_were_scored and not self._env.needs_group(group.example)
        if penalizes and all(failure.kind == "timeout" for failure in failures):  # so the replies are the cause
            for each in unscored:
                each.timed_out |= each.score is None
            return None
        first = max(failures, key=lambda failure: failure.unreachable)
        first.indices, first.kept = sorted(index for failure in failures for index in failure.indices), True
        return first

    async def _score(self, group: _Group, played: Sequence[EndedRollout]) -> Failed | None:
        assert group.example is not None
        indices = [each.job.index for each in played]

        def on_retry(error: Exception) -> None:
            self._report(self._failure(group, indices, error, "scoring_retry"))

        try:
            await self._scorer.score(group.example, played, on_retry)
        except Exception as error:
            failure = self._failure(group, indices, error)
            if not (group.evaluation and failure.kind == "timeout"):
                return failure
            for each in played:
                each.left_out = failure.summary
        for each in played:
            if (notes := _redacted(each.episode.notes)) and each.score:
                self._keep(archive.JUDGES, group, each.job.index, reward=each.score.reward, notes=notes)
        if not self._env.needs_group(group.example):
            self._release(played)  # its sandbox need not wait for the group's slowest rollout
        return None

    def _release(self, played: Iterable[EndedRollout]) -> None:
        timeout_s = self._settings.scoring_timeout_s
        for each in played:
            if not each.released:
                each.released, whose = True, (each.job.group_id, each.job.index)
                releasing = self._user_tasks.within(
                    timeout_s, "scoring_timeout_s", self._env.release(each.episode), whose
                )
                releasing.add_done_callback(_warn_if_failed)

    def _failure(
        self, group: _Group, indices: list[int], error: BaseException, kind: FailureKind | None = None
    ) -> Failed:
        late = isinstance(error, DeadlineError)
        kind = kind or ("timeout" if late else "error")
        trace = error.where if isinstance(error, DeadlineError) else "".join(traceback.format_exception(error))
        unreachable = not isinstance(error, CallError) and is_unreachable(error)
        error = leaf_errors(error)[0]
        while not str(error) and error.__cause__:  # verifiers wraps errors in ones with no message
            error = error.__cause__
        cause = str(error) if late or kind == "too_long" else f"{type(error).__name__}: {error}"
        cause, trace = redact(cause), redact(trace)
        for index in indices:
            episode = group.played[index].episode if index in group.played else Episode([])
            kept = {"traceback": trace, "messages": episode.messages, "notes": _redacted(episode.notes)}
            self._keep(archive.FAILURES, group, index, kind=kind, cause=cause, **kept)
        summary = f"example {group.example_id}: {' '.join(cause[:_SUMMARY_CHARACTERS].split())}"
        return Failed(
            group_id=group.group_id,
            indices=indices,
            kind=kind,
            summary=summary,
            traceback=trace,
            unreachable=unreachable,
        )

    def _keep(self, name: str, group: _Group, index: int, **fields: Any) -> None:
        where = {"example_id": group.example_id, "group_id": group.group_id, "index": index}
        archive.append(Path(self._settings.logs, name), self._settings.label, **where, **fields)


def _is_due_again(scoring: asyncio.Task[Failed | None] | None) -> bool:
    """Its failure has been reported, or it met an outage that may have passed while the rest of its group ran."""
    failure = scoring.result() if scoring and scoring.done() else None
    return scoring is None or bool(failure and failure.unreachable)


def _warn_if_failed(releasing: asyncio.Future[None]) -> None:
    if error := releasing.exception():
        traceback.print_exception(error)
        warn_once(f"cleaning up after a rollout failed with a {type(error).__name__}. See the worker's log.")


def _redacted(notes: list[str]) -> list[str]:
    return [redact(note) for note in notes]
