"""Scores episodes, and accepts nothing but a finite reward."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from orchestrator.envs.interface import DeadlineError, Environment, Example, Score
from orchestrator.envs.rewards import finite
from orchestrator.workers.encoding import Played
from orchestrator.workers.messages import Load
from orchestrator.workers.tasks import Tasks

_FIRST_BACKOFF_S = 0.25


class Scorer:
    def __init__(self, env: Environment, settings: Load, tasks: Tasks) -> None:
        self._env = env
        self._settings = settings
        self._tasks = tasks
        self._metric = settings.eval_metric or env.eval_metric
        limit = settings.max_concurrent_scoring
        self._place: AbstractAsyncContextManager[Any] = asyncio.Semaphore(limit) if limit else nullcontext()

    async def score(self, example: Example, played: Sequence[Played], on_retry: Callable[[Exception], None]) -> None:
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

    def penalise(self, played: Played) -> bool:
        """Give a rollout that timed out the reward that its environment names for that, if there is one."""
        penalty = self._settings.timeout_reward
        if penalty is None or not played.policy.calls or (played.job.evaluation and self._metric):
            return False
        played.score, played.timed_out = Score(penalty), True
        return True

    async def _attempt(self, example: Example, played: Sequence[Played]) -> None:
        async with self._place:
            scoring = self._env.score(example, [each.episode for each in played])
            scores = await self._tasks.within(self._settings.scoring_timeout_s, "scoring_timeout_s", scoring)
        if len(scores) != len(played):
            raise ValueError(f"the environment gave {len(scores)} scores to {len(played)} rollouts")
        checked = [self._checked(score, played[0].job.evaluation) for score in scores]
        for each, score in zip(played, checked, strict=True):
            each.score = score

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
