"""Draws reasoning-gym's puzzles, and splits them."""

import difflib
import inspect
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

from reasoning_gym.factory import DATASETS, create_dataset

Tasks = str | Sequence[str] | Mapping[str, Mapping[str, Any]]

_DRAWS_PER_EXAMPLE = 10  # before a task is taken to have no more to give


@dataclass(frozen=True)
class Puzzle:
    task: Any
    entry: dict[str, Any]
    held_out: bool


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


def draw_puzzles(tasks: Tasks, seed: int, train: int, held_out: int, allow_eval: bool) -> Iterator[Puzzle]:
    """So many of each side, all different, from the tasks in turn."""
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    if not names or train < 1 or held_out < 0:
        raise ValueError("tasks must name at least one task, train must be positive, and held_out not negative")
    draws = _DRAWS_PER_EXAMPLE * max(train, 10 * held_out, 100)
    start = Random(seed).randrange(1 << 30)  # item i is drawn from seed + i, so near seeds would share their items
    opened = [open_task(n, tasks[n] if isinstance(tasks, Mapping) else {}, start, draws, allow_eval) for n in names]
    seen: set[str] = set()
    counts = [0, 0]
    for index, task in product(range(draws // len(opened)), opened):
        entry = task[index]
        question = entry["question"]
        side = zlib.crc32(question.encode()) % 10 == 0  # by its text, so no seed trains on what another holds out
        if question not in seen and counts[side] < (train, held_out)[side]:
            seen.add(question)
            counts[side] += 1
            yield Puzzle(task, entry, side)
        if counts == [train, held_out]:
            return
    raise ValueError(
        f"these tasks gave only {counts[0]} training and {counts[1]} held-out questions that differ. "
        "Lower train and held_out, or add tasks"
    )
