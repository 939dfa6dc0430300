"""Repeat a letter. One other reply starts a job that never ends, until the environment's own deadline cancels it."""

import asyncio

from orchestrator.worker.envs.interface import DeadlineError
from testkit.envs.echo import Echo

_DEADLINE_S = 0.02


class Dawdler(Echo):
    def __init__(self, letters, endless):
        super().__init__(train=2000)
        self._letters, self._endless = letters, endless

    def examples(self, held_out):
        return [example for example in super().examples(held_out) if example["answer"] in self._letters]

    async def rollout(self, example, policy):
        episode = await super().rollout(example, policy)
        if episode.messages[-1]["content"] == self._endless:
            await asyncio.sleep(_DEADLINE_S)
            raise DeadlineError("the job that the reply started did not end")
        return episode


load_environment = Dawdler
