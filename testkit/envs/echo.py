"""Repeat a letter. Written to our own interface, so that its worker starts without importing verifiers."""

import asyncio
import ctypes
import os
import time
from pathlib import Path

from orchestrator.worker.envs.blocking import Awaited
from orchestrator.worker.envs.interface import Environment, Episode, Score
from testkit.tiny_model import LETTERS


class Echo(Environment):
    """`faults` maps an example's id to what goes wrong with it. With `once`, a folder, each goes wrong only once."""

    reward_weights = {"echoed": 1.0}

    def __init__(self, train=64, turns=1, delay_s=0.0, faults=None, once=None):
        self._train, self._turns, self._delay_s, self._faults, self._once = train, turns, delay_s, faults or {}, once

    def examples(self, held_out):
        letters = [LETTERS[index % len(LETTERS)] for index in range(16 if held_out else self._train)]
        return [
            {"example_id": index, "prompt": [{"role": "user", "content": letter}], "answer": letter, "split": held_out}
            for index, letter in enumerate(letters)
        ]

    async def rollout(self, example, policy):
        messages = list(example["prompt"])
        if self._strikes(example, "too_long"):
            messages[0] = {"role": "user", "content": "x" * 1000}
        if self._strikes(example, "raise"):
            raise KeyError("the environment broke")
        if self._strikes(example, "hang"):
            await asyncio.Event().wait()
        if self._strikes(example, "crash"):
            os._exit(3)
        if self._strikes(example, "segfault"):
            await Awaited(ctypes.string_at)(0)
        if self._strikes(example, "block"):
            time.sleep(3600)
        for turn in range(self._turns):
            messages += example["prompt"] if turn else []
            messages.append({"role": "assistant", "content": (await policy.chat(messages)).message["content"]})
            await asyncio.sleep(self._delay_s)
        return Episode(messages)

    def needs_group(self, example):
        return False

    async def score(self, example, episodes):
        if self._strikes(example, "endless_grader"):
            await Awaited(time.sleep)(3600)
        if self._strikes(example, "spinning_grader"):
            await Awaited(_spin)()
        if self._strikes(example, "judge_down"):
            raise ConnectionError("the judge is down")
        rewards = [float(episode.messages[-1]["content"] == example["answer"]) for episode in episodes]
        return [Score(reward, {"echoed": reward}) for reward in rewards]

    def _strikes(self, example, fault):
        if fault not in (self._faults.get(str(example["example_id"])), self._faults.get("all")):
            return False
        if self._once is None:
            return True
        marker = Path(self._once) / f"{fault}-{example['example_id']}"
        first = not marker.exists()
        marker.touch()
        return first


def _spin():
    while True:
        time.sleep(0.001)


load_environment = Echo
