"""Multi-turn: hear who has what, then answer one question a turn about it."""

import random
from typing import Any

import verifiers as vf
from datasets import Dataset

NAMES = ["Ann", "Ben", "Eve", "Joe", "Kim", "Max", "Sam", "Tom"]
THINGS = ["ball", "bike", "book", "cake", "cat", "coat", "dog", "drum", "fish", "hat", "key", "kite", "map", "pen"]
QUESTION = "What does {} have?"
WORKED_EXAMPLE = [
    {"role": "user", "content": f"Liz has a cup. Roy has a bag. {QUESTION.format('Roy')}"},
    {"role": "assistant", "content": "bag"},
]


class WordRecallEnv(vf.MultiTurnEnv):  # type: ignore[misc]
    async def env_response(self, messages: list[Any], state: dict[str, Any], **_: Any) -> list[Any]:
        return [vf.UserMessage(content=QUESTION.format(state["info"]["asked"][len(state["trajectory"])]))]


async def recalled(completion: list[Any], answer: str) -> float:
    """The share of the questions that were answered rightly."""
    replies = [message["content"].strip(" .\n").lower() for message in completion if message["role"] == "assistant"]
    things = answer.split()
    return sum(reply == thing for reply, thing in zip(replies, things, strict=False)) / len(things)


def load_environment(turns: int = 2, train: int = 2000, held_out: int = 200, seed: int = 0) -> vf.Environment:
    if not 2 <= turns <= len(NAMES):
        raise ValueError(f"turns must be from 2 to {len(NAMES)}")
    if train + held_out > 4000:  # two turns have 5,096 sets of facts
        raise ValueError("train and held_out can be at most 4000 together")
    rng = random.Random(seed)
    by_facts: dict[frozenset[tuple[str, str]], dict[str, Any]] = {}  # so that no set of facts is in both splits
    while len(by_facts) < held_out + train:
        owned = dict(zip(rng.sample(NAMES, turns), rng.sample(THINGS, turns), strict=True))
        asked = rng.sample(list(owned), turns)
        facts = " ".join(f"{name} has a {thing}." for name, thing in owned.items())
        row = {"question": f"{facts} {QUESTION.format(asked[0])}", "answer": " ".join(owned[name] for name in asked)}
        by_facts.setdefault(frozenset(owned.items()), {**row, "info": {"asked": asked}})
    rows = list(by_facts.values())
    return WordRecallEnv(
        dataset=Dataset.from_list(rows[held_out:]),
        eval_dataset=Dataset.from_list(rows[:held_out]) if held_out else None,
        system_prompt="Answer with one word.",
        few_shot=WORKED_EXAMPLE,
        rubric=vf.Rubric(funcs=[recalled]),
        separate_reasoning=True,
        max_turns=turns,
    )
