"""Competition-style mathematics, generated or from a Hugging Face data set, graded by math-verify."""

import zlib
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

import math_verify
import verifiers as vf
from datasets import Dataset, load_dataset
from math_verify.errors import TimeoutException

from math_problems.problems import FAMILIES

INSTRUCTION = "\n\nPut your final answer in \\boxed{}."
MOST_GENERATED = 100_000
TIMEOUT_S = 5


def last_boxed(text: str) -> str | None:
    """What stands in the last `\\boxed{}`, if that is closed."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for position, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:position]
    return None


def final_answer(completion: list[Any]) -> str | None:
    said = completion[-1]["content"].rpartition("</think>")[2]
    return None if "<think>" in said else last_boxed(said)


def correct(completion: list[Any], answer: str) -> float:
    given = final_answer(completion)
    if given is None or given == answer:
        return float(given == answer)
    try:
        gold, guess = (
            math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=TIMEOUT_S, raise_on_error=True)
            for text in (answer, given)
        )
        return float(math_verify.verify(gold, guess, timeout_seconds=TIMEOUT_S, raise_on_error=True))
    except TimeoutException:  # a BaseException, which would end the process
        raise TimeoutError(f"math-verify took over {TIMEOUT_S} s to compare {given!r} with {answer!r}") from None


async def boxed(completion: list[Any]) -> float:
    return float(final_answer(completion) is not None)


def generated(level: int, seed: int) -> Iterator[tuple[str, str]]:
    rng = Random(seed)
    while True:
        question, answer = rng.choice(FAMILIES)(rng, level)
        if answer not in (0, 1):  # those would reward guessing
            yield question, str(answer)


def published(name: str, subset: str | None, split: str, columns: list[str], seed: int) -> Iterator[tuple[str, str]]:
    data = load_dataset(name, subset, split=split)
    if missing := [column for column in columns if column not in data.column_names]:
        raise ValueError(
            f"{name} has no column {missing[0]!r}. Set question_column and answer_column from {data.column_names}"
        )
    for row in data.select_columns(columns).shuffle(seed=seed):
        question, solution = (row[column] for column in columns)
        if not isinstance(question, str) or solution in (None, ""):
            raise ValueError(f"{name} has a row without a question in text and an answer: {row!r:.200}")
        # A worked solution ends in its answer: boxed in MATH, after #### in GSM8K.
        yield question, last_boxed(str(solution)) or str(solution).rpartition("####")[2].strip()


def divide(problems: Iterable[tuple[str, str]], train: int, held_out: int) -> tuple[dict[str, str], dict[str, str]]:
    """A question's text decides its side, so nothing held out is trained on at any seed or level."""
    sides: tuple[dict[str, str], dict[str, str]] = ({}, {})
    for question, answer in problems:
        side = zlib.crc32(question.encode()) % 10 == 0
        if len(sides[side]) < (train, held_out)[side]:
            sides[side].setdefault(question, answer)
        if len(sides[0]) == train and len(sides[1]) == held_out:
            break
    return sides


def load_environment(
    level: int = 2,
    seed: int = 0,
    train: int = 20_000,
    held_out: int = 500,
    dataset: str | None = None,
    subset: str | None = None,
    split: str = "train",
    question_column: str = "problem",
    answer_column: str = "answer",
) -> vf.Environment:
    if dataset:
        if level != 2:
            raise ValueError("level has no effect on a dataset. Remove one of them")
        problems = published(dataset, subset, split, [question_column, answer_column], seed)
    elif (subset, split, question_column, answer_column) != (None, "train", "problem", "answer"):
        raise ValueError("subset, split and the columns describe a dataset. Name one, or remove them")
    elif level not in (1, 2, 3):
        raise ValueError("level must be 1, 2 or 3")
    else:
        problems = generated(level, seed)
    if not (0 < train <= MOST_GENERATED and 0 <= held_out <= MOST_GENERATED // 10) and not dataset:
        raise ValueError(f"train must be from 1 to {MOST_GENERATED}, and held_out from 0 to {MOST_GENERATED // 10}")
    training, evaluation = (
        [{"prompt": [{"role": "user", "content": q + INSTRUCTION}], "answer": answer} for q, answer in side.items()]
        for side in divide(problems, train, held_out)
    )
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(training),
        eval_dataset=Dataset.from_list(evaluation) if evaluation else None,
        rubric=vf.Rubric(funcs=[correct, boxed], weights=[1.0, 0.0]),
    )
