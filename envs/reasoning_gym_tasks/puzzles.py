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

from inflight_grading.marks import marked_text
from reasoning_gym_tasks.levels import Levels, settings_by_level

Tasks = str | Sequence[str] | Mapping[str, Mapping[str, Any]]

_DRAWS_PER_EXAMPLE = 10  # before a task is taken to have no more to give


@dataclass(frozen=True)
class Puzzle:
    task: Any
    entry: dict[str, Any]
    held_out: bool
    level: int  # from 1

    def score(self, reply: str) -> float:
        given = marked_text(reply, tags_only=True)
        try:
            # Below full marks, its graders pay for any text that holds the answer: 12 would earn half of 2.
            return float(bool(given) and self.task.score_answer(given, self.entry) >= 1)
        except Exception:  # some raise at an answer that they can't parse
            self.task.score_answer(self.entry["answer"], self.entry)  # one that raises at its own answer too has failed
            return 0.0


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


def draw_puzzles(
    tasks: Tasks, seed: int, train: int, held_out: int, allow_eval: bool, levels: Levels | None = None
) -> Iterator[Puzzle]:
    """So many of each side, all different, from the tasks and their levels in turn."""
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    if not names or train < 1 or held_out < 0:
        raise ValueError("tasks must name at least one task, train must be positive, and held_out not negative")
    draws = _DRAWS_PER_EXAMPLE * max(train, 10 * held_out, 100)
    start = Random(seed).randrange(1 << 30)  # item i is drawn from seed + i, so near seeds would share their items
    if unknown := [name for name in (levels if isinstance(levels, Mapping) else ()) if name not in names]:
        raise ValueError(f"levels names {unknown[0]}, which is not among the tasks. Add it there, or remove it")
    opened = []
    for name in names:
        own = tasks[name] if isinstance(tasks, Mapping) else {}
        for level, varied in enumerate([{}] if levels is None else settings_by_level(name, levels), 1):
            if both := sorted(own.keys() & varied.keys()):
                raise ValueError(f"the levels of {name} set its {both[0]}. Remove that from tasks")
            opened.append((open_task(name, {**own, **varied}, start, draws, allow_eval), level))
    seen: set[str] = set()
    counts = [0, 0]
    for index, (task, level) in product(range(draws // len(opened)), opened):
        entry = task[index]
        question = entry["question"]
        side = zlib.crc32(question.encode()) % 10 == 0  # by its text, so no seed trains on what another holds out
        if question not in seen and counts[side] < (train, held_out)[side]:
            seen.add(question)
            counts[side] += 1
            yield Puzzle(task, entry, side, level)
        if counts == [train, held_out]:
            return
    raise ValueError(
        f"these tasks gave only {counts[0]} training and {counts[1]} held-out questions that differ. "
        "Lower train and held_out, or add tasks"
    )
