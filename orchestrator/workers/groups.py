"""A worker's groups, from their first rollout until they are scored and encoded."""

import asyncio
import math
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from loguru import logger

from orchestrator.envs.interface import Environment, Example, Examples, Score
from orchestrator.workers.encoding import Played, encode_group
from orchestrator.workers.messages import Ended, Failed, FailureKind, Load, Notice, Report, Run
from orchestrator.workers.policy import RecordingPolicy
from orchestrator.workers.servers import Servers
from orchestrator.workers.tasks import DeadlineError, Tasks
from orchestrator.workers.teacher import TeacherClient

_FIRST_BACKOFF_S = 0.25


@dataclass
class _Group:
    group_id: int
    example: Example
    example_id: int | str
    evaluation: bool
    played: dict[int, Played] = field(default_factory=dict)
    scorings: dict[int, asyncio.Task[Failed | None]] = field(default_factory=dict)  # of single rollouts
    tasks: Tasks = field(default_factory=Tasks)


class Groups:
    def __init__(
        self,
        env: Environment,
        examples: dict[bool, Examples],
        settings: Load,
        servers: Servers,
        report: Callable[[Report], None],
    ) -> None:
        self._env = env
        self._examples = examples  # by whether they are for evaluation
        self._settings = settings
        self._servers = servers
        self._report = report
        self._open: dict[int, _Group] = {}
        self._user_tasks = Tasks()
        limit = settings.max_concurrent_scoring
        self._scoring_place: AbstractAsyncContextManager[Any] = asyncio.Semaphore(limit) if limit else nullcontext()
        self._teacher = TeacherClient(settings.teacher, settings.scoring_timeout_s) if settings.teacher else None
        self._warned_of_overflow = False
        self.last_deadline_at: float | None = None

    def run(self, job: Run) -> None:
        if job.group_id not in self._open:
            example = self._examples[job.evaluation][job.example]
            named = example.get("example_id")
            example_id = named if isinstance(named, int | str) else job.example
            self._open[job.group_id] = _Group(job.group_id, example, example_id, job.evaluation)
        group = self._open[job.group_id]
        self._start(group, [job.index], self._rollout(group, job))

    def score(self, group_id: int) -> None:
        group = self._open[group_id]
        self._start(group, sorted(group.played), self._finish(group))

    def drop(self, group_id: int) -> None:
        if group := self._open.pop(group_id, None):
            group.tasks.cancel()
            self._release(group.played.values())

    async def close(self, timeout_s: float) -> None:
        for group_id in list(self._open):
            self.drop(group_id)
        await self._user_tasks.wind_down(timeout_s)

    def _start(self, group: _Group, indices: list[int], work: Coroutine[Any, Any, Report]) -> None:
        """Whatever happens in `work`, the orchestrator hears of it."""

        def tell(task: asyncio.Task[Report]) -> None:
            if task.cancelled():
                return
            error = task.exception()
            report = self._failure(group, indices, "error", error) if error else task.result()
            if isinstance(report, Failed):
                self._release([group.played.pop(index) for index in report.indices if index in group.played])
            self._report(report)

        group.tasks.start(work).add_done_callback(tell)

    async def _rollout(self, group: _Group, job: Run) -> Report:
        policy = RecordingPolicy(self._servers, self._settings, job)
        started_at, clock = time.time(), time.monotonic()
        timeout_s = self._settings.rollout_timeout_s
        try:
            episode = await self._user_tasks.within(timeout_s, self._env.rollout(group.example, policy))
        except DeadlineError:
            if policy.itinerary.stranded:
                return self._failure(group, [job.index], "no_server", "it found no server to take its call")
            return self._failure(group, [job.index], "timeout", f"it outlasted rollout_timeout_s = {timeout_s:g}")
        except Exception as error:
            return self._policy_failure(group, job, policy) or self._failure(group, [job.index], "error", error)
        played = group.played[job.index] = Played(job, episode, policy, started_at, time.monotonic() - clock)
        if failure := self._policy_failure(group, job, policy):
            return failure
        if policy.overflow and not self._warned_of_overflow:
            self._warned_of_overflow = True
            self._report(Notice("a history outgrew model.max_seq_len. Such rollouts end as truncated, and are scored."))
        if self._teacher and not job.evaluation:
            played.teaching = group.tasks.start(self._teacher.grade(policy.calls))
        if not (self._settings.score or job.evaluation):
            played.score = Score(0.0)
        elif not self._env.needs_group(group.example):
            group.scorings[job.index] = group.tasks.start(self._score(group, [played]))
        return Ended(group.group_id, job.index)

    def _policy_failure(self, group: _Group, job: Run, policy: RecordingPolicy) -> Failed | None:
        if policy.overflow and not policy.calls:
            limit = self._settings.max_seq_len
            cause = f"its prompt does not fit model.max_seq_len = {limit}. The server says: {policy.overflow}"
            return self._failure(group, [job.index], "too_long", cause)
        return self._failure(group, [job.index], "error", policy.error) if policy.error else None

    async def _finish(self, group: _Group) -> Report:
        played = [group.played[index] for index in sorted(group.played)]
        await asyncio.gather(*(each.teaching for each in played if each.teaching))
        if self._env.needs_group(group.example) and played[0].score is None:
            outcomes = [await self._score(group, played)]
        else:
            outcomes = [await scoring for scoring in group.scorings.values()]
        if failures := [outcome for outcome in outcomes if outcome]:
            failures[0].indices = sorted(index for failure in failures for index in failure.indices)
            return failures[0]
        scored = encode_group(group.group_id, group.example_id, played, self._env.reward_weights)
        scored.distill_weight = self._settings.teacher.weight if self._settings.teacher else 0.0
        self._release(self._open.pop(group.group_id).played.values())
        return scored

    async def _score(self, group: _Group, played: Sequence[Played]) -> Failed | None:
        """Scoring is tried again before anything is generated again: a judge that failed may well answer now."""
        indices, timeout_s = [each.job.index for each in played], self._settings.scoring_timeout_s
        for attempt in range(self._settings.scoring_retries + 1):
            await asyncio.sleep(attempt and _FIRST_BACKOFF_S * 2 ** (attempt - 1))
            try:
                async with self._scoring_place:
                    scoring = self._env.score(group.example, [each.episode for each in played])
                    scores = await self._user_tasks.within(timeout_s, scoring)
                for each, score in zip(played, scores, strict=True):
                    each.score = self._checked(score, group.evaluation)
            except DeadlineError:
                return self._failure(group, indices, "timeout", f"scoring outlasted scoring_timeout_s = {timeout_s:g}")
            except Exception as error:
                failure = self._failure(group, indices, "error", error)
                logger.debug("scoring attempt {} failed: {}", attempt + 1, failure.summary)
            else:
                if not self._env.needs_group(group.example):
                    self._release(played)  # its sandbox need not wait for the group's slowest rollout
                return None
        return failure

    def _checked(self, score: Score, evaluation: bool) -> Score:
        components = {name: float(value) for name, value in score.components.items()}
        reward = score.reward
        if evaluation and (metric := self._settings.eval_metric or self._env.eval_metric):
            if metric not in components:
                raise ValueError(f'eval_metric "{metric}" is none of the reward components {sorted(components)}')
            reward = components[metric]
        if reward is None or not math.isfinite(reward):
            raise ValueError(f"the reward is {reward}, not a finite number")
        return Score(float(reward), components)

    def _release(self, played: Iterable[Played]) -> None:
        for each in played:
            if not each.released:
                each.released = True
                self._user_tasks.start(self._env.release(each.episode))

    def _failure(self, group: _Group, indices: list[int], kind: FailureKind, cause: BaseException | str) -> Failed:
        if kind == "timeout":
            self.last_deadline_at = time.monotonic()
        trace = ""
        if isinstance(cause, BaseException):
            trace = "".join(traceback.format_exception(cause))
            while not str(cause) and cause.__cause__:  # verifiers wraps errors in ones with no message
                cause = cause.__cause__
            cause = f"{type(cause).__name__}: {cause}"
        summary = f"example {group.example_id}: {cause}"
        return Failed(group_id=group.group_id, indices=indices, kind=kind, summary=summary, traceback=trace)
