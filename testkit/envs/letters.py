"""A verifiers environment for the tiny model: repeat a letter. Its reward needs the group, and logs what it saw."""

import asyncio
import json
import uuid
from pathlib import Path

import verifiers as vf
from datasets import Dataset

from testkit.tiny_model import LETTERS


class Letters(vf.SingleTurnEnv):
    async def rollout(self, *arguments):
        state = await super().rollout(*arguments)
        state["serial"] = uuid.uuid4().int % 2**40
        return state


def load_environment(log):
    async def lead_over_the_rest(states) -> list[float]:
        await asyncio.sleep(0)
        hits = [echoed(state["completion"], state["answer"]) for state in states]
        with Path(log).open("a") as file:
            print(json.dumps([[state["example_id"], state["serial"]] for state in states]), file=file)
        return [hit - (sum(hits) - hit) / max(1, len(hits) - 1) for hit in hits]

    def echoed(completion, answer):
        return float(completion[-1]["content"] == answer)

    def serial(state):
        return state["serial"]

    def rows(count, split):
        return Dataset.from_list([{"question": x, "answer": x, "split": split} for x in (LETTERS * count)[:count]])

    rubric = vf.Rubric(funcs=[lead_over_the_rest, echoed, serial], weights=[1, 0, 0])
    return Letters(dataset=rows(400, "train"), eval_dataset=rows(32, "held out"), rubric=rubric, eval_metric="echoed")
