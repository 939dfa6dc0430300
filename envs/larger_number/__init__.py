"""Single-turn: say which of two numbers is larger."""

import random
from itertools import combinations
from typing import Any

import verifiers as vf
from datasets import Dataset

QUESTION = "Which is larger, {} or {}?"
WORKED_EXAMPLE = [{"role": "user", "content": QUESTION.format(3, 8)}, {"role": "assistant", "content": "8"}]


async def correct(completion: list[Any], answer: str) -> float:
    return float(completion[-1]["content"].strip(" .\n") == answer)


def load_environment(train: int = 2000, held_out: int = 200, seed: int = 0) -> vf.Environment:
    pairs = list(combinations(range(10, 100), 2))  # unordered, so no held-out pair is trained on the other way round
    if train + held_out > len(pairs):
        raise ValueError(f"train and held_out can be at most {len(pairs)} together")
    rng = random.Random(seed)
    rows = [
        {"question": QUESTION.format(*rng.sample(pair, 2)), "answer": str(max(pair))}
        for pair in rng.sample(pairs, held_out + train)
    ]
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(rows[held_out:]),
        eval_dataset=Dataset.from_list(rows[:held_out]) if held_out else None,
        system_prompt="Answer with a number.",
        few_shot=WORKED_EXAMPLE,
        rubric=vf.Rubric(funcs=[correct]),
        separate_reasoning=True,
    )
