"""Environments whose faults strike at a known point, so that no test depends on timing."""

import asyncio
import ctypes
import os
import time
from collections import Counter
from itertools import count
from pathlib import Path

from inflight_rl.env import Env
from orchestrator.worker.envs.interface import DeadlineError, Score
from testkit.envs.echo import Echo


def block_the_loop():
    time.sleep(3600)


async def segfault_on_a_thread():
    await asyncio.to_thread(ctypes.string_at, 0)


TROUBLES = {
    "exit": lambda: os._exit(3),
    "segfault": segfault_on_a_thread,
    "block": block_the_loop,
    "hang": lambda: asyncio.Event().wait(),
}


def once(trouble, folder, together=1):
    """The trouble strikes when `together` rollouts are running, in the last of them."""
    arrivals, struck = count(1), Path(folder, "struck")

    async def rollout(example, policy):
        await policy.chat("0")
        if not struck.exists():
            if next(arrivals) == together:
                struck.touch()
                await TROUBLES[trouble]()
            await asyncio.Event().wait()

    return Env(["0"] * 64, rollout=rollout, rewards=lambda: 1)


def gated(folder, broken_every=None):
    """Rollouts end only once the file `go` exists, but for every nth, which fails at once."""

    async def rollout(example, policy):
        if broken_every and next(starts) % broken_every == 0 and not Path(folder, "go").exists():
            raise KeyError("broken")
        while not Path(folder, "go").exists():
            await asyncio.sleep(0.01)
        await policy.chat("0")

    starts = count()
    return Env(["0"] * 64, rollout=rollout, rewards=lambda: 1)


def flaky_judge():
    calls = count(1)

    async def judge(notes):
        if next(calls) % 10 == 0:
            raise ConnectionError("the judge is down")
        notes.append("well done")
        return 1

    return Env(["0"] * 64, rewards=judge)


def served(folder):
    """Its server is down until the file `go` exists."""

    async def rollout(example, policy):
        if not Path(folder, "go").exists():
            raise ConnectionRefusedError("the server is down")
        await policy.chat("0")

    return Env(["0"] * 4, rollout=rollout, rewards=lambda: 1)


def slow_to_reload(folder):
    """Once the file `slow` exists, it never loads. Rollouts end only when a worker has got stuck there."""
    if Path(folder, "slow").exists():
        Path(folder, "stuck").touch()
        time.sleep(3600)

    async def rollout(example, policy):
        await policy.chat("0")
        while not Path(folder, "stuck").exists():
            await asyncio.sleep(0.01)

    return Env(["0"] * 64, rollout=rollout, rewards=lambda: 1)


class Late(Echo):
    """The first rollout of each group is late so many `times`, after its call. Every other gets a reward of 1."""

    def __init__(self, times):
        super().__init__(delay_s=0.1)
        self._times, self._tries = times, Counter()

    async def rollout(self, example, policy):
        episode = await super().rollout(example, policy)
        self._tries[policy.group_id] += policy.index == 0
        if policy.index == 0 and self._tries[policy.group_id] <= self._times:
            raise DeadlineError("the job did not end")
        return episode

    async def score(self, example, episodes):
        return [Score(1.0) for _ in episodes]


def hanging():
    async def rollout(example, policy):
        if example["answer"] == "hangs":
            await asyncio.sleep(0.1)
            raise DeadlineError("the sandbox did not start")
        await policy.chat("0")

    rows = [{"prompt": "0", "answer": answer} for answer in ("hangs", "a", "b", "c")]
    return Env(rows, rollout=rollout, rewards=lambda: 1)


def load_environment(kind, **arguments):
    kinds = (once, gated, flaky_judge, served, slow_to_reload, Late, hanging)
    return {each.__name__.lower(): each for each in kinds}[kind](**arguments)
