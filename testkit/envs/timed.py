"""Asks a sleeping server to take the times listed in a JSON file: a list for each example, of one for each rollout."""

import json
from itertools import cycle
from pathlib import Path

from orchestrator.worker.envs.interface import Environment, Episode, Score


class Timed(Environment):
    def __init__(self, path):
        self._durations_s = [cycle(row) for row in json.loads(Path(path).read_text())]

    def examples(self, held_out):
        return [] if held_out else [{"example_id": index} for index in range(len(self._durations_s))]

    async def rollout(self, example, policy):
        messages = [{"role": "user", "content": str(next(self._durations_s[example["example_id"]]))}]
        return Episode([*messages, (await policy.chat(messages)).message])

    def needs_group(self, example):
        return True

    async def score(self, example, episodes):
        return [Score(index % 2) for index in range(len(episodes))]


load_environment = Timed
