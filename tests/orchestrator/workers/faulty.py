"""Environments whose faults strike at a known point, so that no test depends on timing."""

import asyncio
import ctypes
import os
import time
from itertools import count
from pathlib import Path

from inflight_rl.env import Env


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


def load_environment(kind, **arguments):
    return {"once": once, "gated": gated, "flaky_judge": flaky_judge}[kind](**arguments)
