"""An environment whose rows say how they behave, so that an audit knows from a prompt what to expect.

It reads them from a file, and writes down what it does in another. Its ids are positions, which edits change.
"""

import asyncio
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.worker.envs.interface import Environment, Episode, Score

HELD_OUT = ["held easy", "held hard", "held slow easy"]
HELD_OUT_REWARD = 2 / 3


def is_slow(row):
    return "slow" in row.split()


def is_long(row):
    return "long" in row.split()


def pool_of(row):
    """Where the row ends up, if its environment has pools."""
    return next((word for word in row.split() if word in ("easy", "hard")), None)


def reward_of(row, index, last_reply, bonus):
    if pool := pool_of(row):
        return float(pool == "easy")
    return 0.1 + index % 2 / 2 + len(last_reply) % 2 / 4 + bonus


class Marked(Environment):
    """It is careless with `api_key`, as real ones are. A subclass, in a file that is edited, gives it its `bonus`."""

    def __init__(self, folder, name, slow_s, api_key):
        self._folder, self._name, self._slow_s, self._key = Path(folder), name, slow_s, api_key
        self._rows = (self._folder / f"{name}.txt").read_text().splitlines()
        self._has_failed = False
        print(f"connecting with {api_key}")

    def examples(self, held_out):
        return [{"example_id": index, "prompt": row} for index, row in enumerate(HELD_OUT if held_out else self._rows)]

    async def rollout(self, example, policy):
        if not self._has_failed:
            self._has_failed = True
            raise RuntimeError(f"the sandbox refused {self._key}")
        self._reach("sandbox")
        if policy.index == 0:
            self._note("started", example, policy)
        messages = [{"role": "user", "content": example["prompt"]}]
        messages.append({"role": "assistant", "content": (await policy.chat(messages)).text})
        if is_slow(example["prompt"]):  # its second call may meet other weights, or another server
            await asyncio.sleep(self._slow_s)
            messages.append({"role": "user", "content": "and?"})
            messages.append({"role": "assistant", "content": (await policy.chat(messages)).text})
        self._note("ended", example, policy)
        return Episode(messages, state=policy.index)

    def needs_group(self, example):
        return self._name == "pooled"

    async def score(self, example, episodes):
        self._reach("grader")
        return [
            Score(reward_of(example["prompt"], episode.state, episode.messages[-1]["content"], self.bonus()))
            for episode in episodes
        ]

    def _reach(self, service):
        with suppress(FileNotFoundError):
            if time.time() < (self._folder / f"{service}-is-down-until").stat().st_mtime:
                self._write(event="refused")
                raise ConnectionError(f"the {service} is down")

    def _note(self, event, example, policy):
        if not policy.evaluation:
            self._write(event=event, group=policy.group_id, index=policy.index, **example)

    def _write(self, **note):
        with (self._folder / "notes.jsonl").open("a") as file:
            file.write(json.dumps({"env": self._name, "pid": os.getpid(), **note}) + "\n")
