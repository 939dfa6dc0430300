"""Competition-style mathematics, generated or from a Hugging Face data set."""

import asyncio
import zlib
from collections.abc import Iterable, Iterator
from itertools import cycle
from random import Random
from typing import Any

import verifiers as vf
from datasets import Dataset, load_dataset

from inflight_grading.marks import final_answer, last_box
from inflight_grading.values import states_value
from math_problems.problems import FAMILIES

INSTRUCTION = "\n\nPut your final answer in \\boxed{}."
MOST_GENERATED = 100_000

Row = dict[str, Any]


async def correct(completion: list[Any], answer: str) -> float:
    said = completion[-1]["content"] or ""
    return float(bool(last_box(said)) and await asyncio.wrap_future(states_value(said, answer)))


async def boxed(completion: list[Any]) -> float:
    box = last_box(completion[-1]["content"] or "")
    return float(bool(box and box.text))


def generated(levels: list[int], seed: int) -> Iterator[tuple[str, Row]]:
    rng = Random(seed)
    for level in cycle(levels):
        question, answer = rng.choice(FAMILIES)(rng, level)
        if answer not in (0, 1):  # those would reward guessing
            yield question, {"answer": str(answer), **({"difficulty": level} if len(levels) > 1 else {})}


def published(name: str, subset: str | None, split: str, columns: list[str], seed: int) -> Iterator[tuple[str, Row]]:
    """`columns` are those of the question, the answer and perhaps the difficulty."""
    data = load_dataset(name, subset, split=split)
    if missing := [column for column in columns if column not in data.column_names]:
        raise ValueError(
            f"{name} has no column {missing[0]!r}. Set question_column, answer_column and any difficulty_column "
            f"from {data.column_names}"
        )
    for row in data.select_columns(columns).shuffle(seed=seed):
        question, solution, *difficulty = (row[column] for column in columns)
        if not isinstance(question, str) or solution in (None, ""):
            raise ValueError(f"{name} has a row without a question in text and an answer: {row!r:.200}")
        # A worked solution ends in its answer: boxed in MATH, after #### in GSM8K.
        answer = final_answer(str(solution)).rpartition("####")[2].strip()
        yield question, {"answer": answer, **({"difficulty": difficulty[0]} if difficulty else {})}


def divide(problems: Iterable[tuple[str, Row]], train: int, held_out: int) -> tuple[dict[str, Row], dict[str, Row]]:
    """A question's text decides its side, so nothing held out is trained on at any seed or level."""
    sides: tuple[dict[str, Row], dict[str, Row]] = ({}, {})
    for question, row in problems:
        side = zlib.crc32(question.encode()) % 10 == 0
        if len(sides[side]) < (train, held_out)[side]:
            sides[side].setdefault(question, row)
        if len(sides[0]) == train and len(sides[1]) == held_out:
            break
    return sides


def load_environment(
    level: int | list[int] = 2,
    seed: int = 0,
    train: int = 20_000,
    held_out: int = 500,
    dataset: str | None = None,
    subset: str | None = None,
    split: str = "train",
    question_column: str = "problem",
    answer_column: str = "answer",
    difficulty_column: str | None = None,
) -> vf.Environment:
    levels = level if isinstance(level, list) else [level]
    columns = [question_column, answer_column, *filter(None, [difficulty_column])]
    if dataset:
        if level != 2:
            raise ValueError("level has no effect on a dataset. Remove one of them")
        problems = published(dataset, subset, split, columns, seed)
    elif (subset, split, columns) != (None, "train", ["problem", "answer"]):
        raise ValueError("subset, split and the columns describe a dataset. Name one, or remove them")
    elif not levels or any(each not in (1, 2, 3) for each in levels):
        raise ValueError("level must be 1, 2 or 3, or a list of those")
    else:
        problems = generated(levels, seed)
    if not (0 < train <= MOST_GENERATED and 0 <= held_out <= MOST_GENERATED // 10) and not dataset:
        raise ValueError(f"train must be from 1 to {MOST_GENERATED}, and held_out from 0 to {MOST_GENERATED // 10}")
    training, evaluation = (
        [{"prompt": [{"role": "user", "content": q + INSTRUCTION}], **row} for q, row in side.items()]
        for side in divide(problems, train, held_out)
    )
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(training),
        eval_dataset=Dataset.from_list(evaluation) if evaluation else None,
        rubric=vf.Rubric(funcs=[correct, boxed], weights=[1.0, 0.0]),
        separate_reasoning=True,
    )
