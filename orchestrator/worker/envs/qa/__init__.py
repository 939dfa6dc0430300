"""A file of questions and answers, with a grader."""

import hashlib
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from loguru import logger

from contracts.records import Message
from inflight_common.errors import ConfigError
from inflight_grading.marks import plain
from orchestrator.worker.envs.interface import Environment, Episode, Example, Examples, Policy, Score
from orchestrator.worker.envs.qa.grading.grader import Grader
from orchestrator.worker.envs.qa.question import Question
from orchestrator.worker.envs.qa.reading.rows import Row
from orchestrator.worker.envs.qa.reading.sources import read_dataset, read_file
from orchestrator.worker.envs.qa.settings import Settings, parse
from orchestrator.worker.envs.qa.spool import Spool

DEFAULT_HELD_OUT_SHARE = 0.1


class _Rows(Sequence[Example]):
    """What a resume knows the examples by: worked examples change with the rows' order."""

    is_stored = True

    def __init__(self, questions: Sequence[Question], positions: Sequence[int]) -> None:
        self._questions, self._positions = questions, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        question = self._questions[position := self._positions[index]]
        answer = question.answers[0] if len(question.answers) == 1 else question.answers
        images = {"images": [each.digest for each in question.images]} if question.images else {}
        return {"example_id": position, "prompt": question.messages, "answer": answer, **images}


class _Examples(Sequence[Example]):
    def __init__(self, questions: Sequence[Question], positions: Sequence[int], opening: list[Message]) -> None:
        self.source = _Rows(questions, positions)
        self._questions, self._positions, self._opening = questions, positions, opening

    @property
    def difficulties(self) -> Iterable[Any]:
        return (self._questions[position].row.get("difficulty") for position in self._positions)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, position: Any) -> Any:
        row = self.source[position]
        return {**row, "prompt": [*self._opening, *self._questions[row["example_id"]].prompt]}


class QuestionEnvironment(Environment):
    reward_weights = {"correct": 1.0}

    def __init__(self, questions: Spool, sides: dict[bool, list[int]], grader: Grader, opening: list[Message]):
        self._questions = questions  # an example's id is its position here
        self._sides = {held_out: array("I", positions) for held_out, positions in sides.items()}
        self._grader = grader
        self._opening = opening

    def examples(self, held_out: bool) -> Examples:
        return _Examples(self._questions, self._sides[held_out], self._opening)

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        reply = await policy.chat(example["prompt"])
        return Episode(policy.transcript, reply.content, truncated=reply.finish_reason == "length")

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        question, scores = self._questions[example["example_id"]], []
        for episode in episodes:
            correct = float(await self._grader.grade(episode.state.strip(), question, episode.notes))
            scores.append(Score(correct, {"correct": correct}))
        return scores

    async def close(self) -> None:
        await self._grader.close()


def load_environment(*, evaluated: bool = False, **args: Any) -> Environment:
    """Unless `args` say otherwise, questions are held out only from a run that evaluates."""
    settings, grader = parse(args)
    questions, keys = Spool(), list[bytes]()

    def read(path: str | None, split: str) -> None:
        for question in _read(settings, path, split):
            grader.complete(question)
            questions.append(question)
            # A question that is repeated stays on one side.
            key = plain(question.text) + "".join(each.digest for each in question.images)
            keys.append(hashlib.sha256(f"{settings.seed} {key}".encode()).digest())

    read(settings.path, settings.split)
    own = len(questions)
    if apart := settings.held_out_path or settings.held_out_split:
        read(settings.held_out_path, settings.held_out_split or "")
    grader.prepare(questions)
    if apart:
        held_out = list(range(own, len(questions)))
    else:
        default = DEFAULT_HELD_OUT_SHARE if evaluated else 0
        held_out = _draw(keys, default if settings.held_out_share is None else settings.held_out_share)
    unseen = {keys[position] for position in held_out}
    training = [position for position in range(own) if keys[position] not in unseen]
    if apart and len(training) < own:
        first = next(questions[position].row.place for position in range(own) if keys[position] in unseen)
        logger.warning("{} rows are held out too, so are not trained on. The first is {}.", own - len(training), first)
    worked = _worked_examples(settings.worked_examples, questions, training)
    shown = {keys[position] for position in worked}
    training = [position for position in training if keys[position] not in shown]
    opening: list[Message] = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    for question in (questions[position] for position in worked):
        opening += [*question.prompt, {"role": "assistant", "content": question.answers[0]}]
    return QuestionEnvironment(questions, {False: training, True: held_out}, grader, opening)


def _worked_examples(count: int, questions: Spool, training: list[int]) -> list[int]:
    """The first training rows whose answers differ, since a model copies an answer that it is shown twice."""
    if count and count >= len(training):
        raise ConfigError(f"args: worked_examples leaves none of {len(training)} questions to train on. Lower it.")
    first: dict[str, int] = {}
    for position in training:
        if len(first) == count:
            break
        first.setdefault(plain(questions[position].answers[0]), position)
    return list(dict.fromkeys([*first.values(), *training]))[:count]


def _read(settings: Settings, path: str | None, split: str) -> Iterator[Question]:
    columns = settings.question_column, settings.answer_column
    rows: Iterable[Row]
    if path:
        rows = read_file(Path(path), columns, settings.encoding)
    else:
        rows = read_dataset(settings.dataset or "", settings.subset, split)
    questions = (Question.read(row, *columns) for row in rows if not row.is_blank())
    if not (first := next(questions, None)):
        raise ConfigError(
            f"{path or settings.dataset} has no questions. Add rows with the columns {' and '.join(columns)}."
        )
    if not settings.image_column and (unused := next(filter(first.row.has, ("image", "images")), None)):
        logger.warning('the model is not shown the column "{0}". To show it, set image_column = "{0}" in args.', unused)
    for question in chain([first], questions):
        if settings.image_column:
            question.read_images(settings.image_column, Path(path or "").expanduser().parent)
        yield question


def _draw(keys: list[bytes], share: float) -> list[int]:
    """The held-out positions, in a random order. A hash ranks the questions, so the rows' order does not matter."""
    ranked = sorted(set(keys)) if share else []
    ranks = {key: rank for rank, key in enumerate(ranked[: math.floor(share * len(ranked) + 1e-9)])}
    return sorted((position for position, key in enumerate(keys) if key in ranks), key=lambda at: ranks[keys[at]])
