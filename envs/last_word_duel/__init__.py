"""Scored by group: name the last of three words. Each reply duels every other reply to the same question.

A reply's reward is its share of duels won, so it depends on the whole group, and its mean is always one half.
Evaluations therefore report `correct`.
"""

import random
from itertools import permutations
from typing import Any

import verifiers as vf
from datasets import Dataset

QUESTION = "What is the last word of: {}"
WORKED_EXAMPLE = [
    {"role": "user", "content": QUESTION.format("red cup sun")},
    {"role": "assistant", "content": "sun"},
]
WORDS = (  # noqa: SIM905
    "apple bird boat book bread chair cloud coin desk door fish flag frog gate gold hand horse house king lake "
    "lamp leaf milk moon nest rain ring river road rock salt ship shoe snow star stone table tree wall wind"
).split()


def merit(completion: list[Any], answer: str) -> int:
    """The bare answer beats one that runs on, which beats a wrong one."""
    words = [word.strip(".,\"'") for word in completion[-1]["content"].lower().split()]
    return (words[:1] == [answer]) + (words == [answer])


async def duels_won(completions: list[list[Any]], answers: list[str]) -> list[float]:
    merits = [merit(completion, answer) for completion, answer in zip(completions, answers, strict=True)]
    if len(merits) == 1:
        return [0.5]
    # A draw counts half. Each reply also draws with itself, which is taken off again.
    return [(sum((own > other) + (own == other) / 2 for other in merits) - 0.5) / (len(merits) - 1) for own in merits]


async def correct(completion: list[Any], answer: str) -> float:
    return float(merit(completion, answer) == 2)


def load_environment(train: int = 2000, held_out: int = 200, seed: int = 0) -> vf.Environment:
    triples = random.Random(seed).sample(list(permutations(WORDS, 3)), held_out + train)
    rows = [{"question": QUESTION.format(" ".join(words)), "answer": words[-1]} for words in triples]
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(rows[held_out:]),
        eval_dataset=Dataset.from_list(rows[:held_out]) if held_out else None,
        system_prompt="Answer with one word.",
        few_shot=WORKED_EXAMPLE,
        rubric=vf.Rubric(funcs=[duels_won, correct], weights=[1.0, 0.0]),
        separate_reasoning=True,
        eval_metric="correct",
    )
