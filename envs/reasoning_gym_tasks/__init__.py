"""Puzzles from the reasoning-gym package, each scored by its own task's grader."""

import difflib
import inspect
import re
import zlib
from collections.abc import Mapping, Sequence
from itertools import product
from random import Random
from typing import Any

import verifiers as vf
from datasets import Dataset
from reasoning_gym.factory import DATASETS, create_dataset
from reasoning_gym.utils import SYSTEM_PROMPTS

from inflight_grading.marks import marked_text

DEFAULT_TASKS = ("chain_sum", "gcd", "knights_knaves", "leg_counting", "prime_factorization", "word_sorting")
_DRAWS_PER_EXAMPLE = 10  # before a task is taken to have no more to give


def open_task(name: str, settings: Mapping[str, Any], seed: int, size: int, allow_eval: bool) -> Any:
    if name not in DATASETS:
        close = difflib.get_close_matches(name, DATASETS, n=3, cutoff=0)
        raise ValueError(f"reasoning-gym has no task {name!r}. The closest are {', '.join(close)}")
    task = create_dataset(name, **settings, seed=seed, size=size)
    if re.search(r"\b(eval|parse_expr)\(answer", inspect.getsource(task.score_answer)) and not allow_eval:
        raise ValueError(
            f"the grader of {name} runs the model's answer as Python, outside any sandbox. "
            "Choose another task, or accept that with allow_eval = true"
        )
    return task


def load_environment(
    tasks: str | Sequence[str] | Mapping[str, Mapping[str, Any]] = DEFAULT_TASKS,
    seed: int = 0,
    train: int = 5000,
    held_out: int = 300,
    allow_eval: bool = False,
) -> vf.Environment:
    """`tasks` names reasoning-gym's tasks, or maps each name to its settings."""
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    if not names or train < 1 or held_out < 0:
        raise ValueError("tasks must name at least one task, train must be positive, and held_out not negative")
    draws = _DRAWS_PER_EXAMPLE * max(train, 10 * held_out, 100)
    start = Random(seed).randrange(1 << 30)  # item i is drawn from seed + i, so near seeds would share their items
    opened = [open_task(n, tasks[n] if isinstance(tasks, Mapping) else {}, start, draws, allow_eval) for n in names]
    puzzles: dict[str, tuple[Any, dict[str, Any]]] = {}
    rows: tuple[list[dict[str, Any]], ...] = ([], [])
    for index, task in product(range(draws // len(opened)), opened):
        entry = task[index]
        question = entry["question"]
        side = zlib.crc32(question.encode()) % 10 == 0  # by its text, so no seed trains on what another holds out
        if question not in puzzles and len(rows[side]) < (train, held_out)[side]:
            puzzles[question] = task, entry
            rows[side].append({"question": question, "answer": str(entry["answer"] or "")})
        if len(rows[0]) == train and len(rows[1]) == held_out:
            break
    else:
        raise ValueError(
            f"these tasks gave only {len(rows[0])} training and {len(rows[1])} held-out questions that differ. "
            "Lower train and held_out, or add tasks"
        )

    def solved(prompt: list[Any], completion: list[Any]) -> float:
        task, entry = puzzles[prompt[-1]["content"]]
        given = marked_text(completion[-1]["content"] or "", tags_only=True)
        try:
            # Below full marks, its graders pay for any text that holds the answer: 12 would earn half of 2.
            return float(bool(given) and task.score_answer(given, entry) >= 1)
        except Exception:  # some raise at an answer that they can't parse
            task.score_answer(entry["answer"], entry)  # one that raises at its own answer too has failed
            return 0.0

    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(rows[0]),
        eval_dataset=Dataset.from_list(rows[1]) if held_out else None,
        system_prompt=SYSTEM_PROMPTS["simple"],
        rubric=vf.Rubric(funcs=[solved]),
        separate_reasoning=True,
    )
