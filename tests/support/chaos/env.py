"""An environment whose slow examples and pools follow from their ids, so that an audit knows what to expect."""

import asyncio
from pathlib import Path

from orchestrator.envs.interface import Environment, Episode, Score


def is_slow(example_id):
    return example_id % 4 == 3


def pool_of(example_id):
    """Where the example ends up, if its environment has pools."""
    return {0: "easy", 1: "hard"}.get(example_id % 6)


class Marked(Environment):
    """Notes in the file `witness` each group that starts. It is careless with `api_key`, as real ones are."""

    def __init__(self, count, slow_s, witness, api_key):
        self._count, self._slow_s, self._witness, self._key = count, slow_s, Path(witness), api_key
        self._has_failed = False
        print(f"connecting with {api_key}")

    def examples(self, held_out):
        return [{"example_id": index, "held_out": held_out} for index in range(2 if held_out else self._count)]

    async def rollout(self, example, policy):
        if not self._has_failed:
            self._has_failed = True
            raise ConnectionError(f"the sandbox refused {self._key}")
        if policy.index == 0 and not policy.evaluation:
            with self._witness.open("a") as file:
                file.write(f"{policy.group_id} {example['example_id']}\n")
        messages = [{"role": "user", "content": f"q{example['example_id']}"}]
        messages.append({"role": "assistant", "content": (await policy.chat(messages)).text})
        if is_slow(example["example_id"]):  # its second call may meet other weights, or another server
            await asyncio.sleep(self._slow_s)
            messages.append({"role": "user", "content": "and?"})
            messages.append({"role": "assistant", "content": (await policy.chat(messages)).text})
        return Episode(messages)

    def needs_group(self, example):
        return True

    async def score(self, example, episodes):
        if pool := pool_of(example["example_id"]):
            return [Score(float(pool == "easy")) for _ in episodes]
        return [
            Score(0.1 + index % 2 / 2 + len(episode.messages[-1]["content"]) % 2 / 4)
            for index, episode in enumerate(episodes)
        ]


load_environment = Marked
