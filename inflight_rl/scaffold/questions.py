"""Looks at a file of questions, and chooses the columns, the grader and the token limits that suit it."""

import math
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from inflight_common.errors import ConfigError
from inflight_grading.marks import final_answer
from orchestrator.worker.envs.qa.question import Question
from orchestrator.worker.envs.qa.reading.rows import MissingColumnsError, column_key
from orchestrator.worker.envs.qa.reading.sources import read_file
from orchestrator.worker.envs.qa.settings import GRADERS

_QUESTION_NAMES = ("question", "prompt", "problem", "query", "instruction", "input", "messages", "text", "q")
_ANSWER_NAMES = ("answer", "groundtruth", "target", "label", "solution", "expected", "output", "response", "correct")
_INSTRUCTIONS = {
    "choice": "Answer with a letter.",
    "number": "Answer with a number.",
    "math": "Give only the answer, in LaTeX.",
    "exact": "Give only the answer.",
}
_WORKED_EXAMPLES = 3
_TEMPLATE_TOKENS = 32  # around a question and its answer, with room to spare
_WORDY = 8  # words in an answer, from which a reply will hardly ever be the same
_CONTEXT = 8192  # of the quickstart's model
_NOTES = {
    "path": "Relative to the folder that rl runs in. `rl examples CONFIG` prints the rows as they are read.",
    "grader": f"One of {', '.join(GRADERS)}. `rl check CONFIG` shows how replies are graded.",
    "system_prompt": "Goes before every question.",
    "worked_examples": "Rows shown with their answers before every question. A small model needs them to start.",
}


@dataclass(frozen=True)
class DataSettings:
    args: dict[str, Any]  # of its environment
    max_tokens: int
    max_seq_len: int
    summary: str
    env_id: str
    notes: dict[str, str]  # on the keys of `args`


def choose_settings(path: Path, question_column: str | None, answer_column: str | None) -> DataSettings:
    if not path.expanduser().is_file():
        raise ConfigError(f"there is no file {path.absolute()}. Give a CSV with the columns question and answer.")
    columns = question_column or "question", answer_column or "answer"
    try:
        questions = _read(path, columns)
    except MissingColumnsError as error:
        columns = _columns(path, [name for name in error.present if name], question_column, answer_column)
        questions = _read(path, columns)
    grader = _prepare_grader(questions)
    answers = [question.answers[0] for question in questions]
    if grader == "exact" and statistics.median(len(answer.split()) for answer in answers) >= _WORDY:
        logger.warning('these answers are sentences, which a reply will seldom match exactly. See grader = "judge".')
    worked = min(_WORKED_EXAMPLES, len(questions) // 5)
    max_tokens = max(map(most_tokens, answers)) + 1  # and the one that ends the turn
    turn = max(most_tokens(question.text) for question in questions) + max_tokens + _TEMPLATE_TOKENS
    worked = max(0, min(worked, _CONTEXT // turn - 1))
    max_seq_len = min(_CONTEXT, 2 ** math.ceil(math.log2((worked + 1) * turn + _TEMPLATE_TOKENS)))
    args = {"path": str(path), "question_column": columns[0], "answer_column": columns[1], "grader": grader}
    return DataSettings(
        {**args, "system_prompt": _INSTRUCTIONS[grader], "worked_examples": worked},
        min(max_tokens, max_seq_len // 2),
        max_seq_len,
        f"{path} has {len(questions)} questions in {columns[0]!r} and answers in {columns[1]!r}. Grader: {grader}.",
        "qa",
        _NOTES,
    )


def _read(path: Path, columns: tuple[str, str]) -> list[Question]:
    if questions := [Question.read(row, *columns) for row in read_file(path, columns, None) if not row.is_blank()]:
        return questions
    raise ConfigError(f"{path} has no questions. Add a line `question,answer`, and a row for each below it.")


def _columns(path: Path, names: list[str], asked: str | None, answered: str | None) -> tuple[str, str]:
    question = asked or _named_like(_QUESTION_NAMES, [name for name in names if name != answered])
    answer = answered or _named_like(_ANSWER_NAMES, [name for name in names if name != question])
    # Of two columns the first asks, unless the "names" are a first row of data.
    if len(names) == 2 and all(re.fullmatch(r"[^\W\d][\w-]*( \w+)?", name) for name in names):
        question = question or next(name for name in names if name != answer)
        answer = answer or next(name for name in names if name != question)
    if question and answer and {column_key(question), column_key(answer)} <= set(map(column_key, names)):
        return question, answer
    raise ConfigError(
        f"{path} has the columns {names!r:.200}. Say which to use with --question-column and --answer-column or, "
        "if it has no header, add the first line question,answer"
    )


def _named_like(usual: Sequence[str], names: list[str]) -> str | None:
    whole = (name for word in usual for name in names if column_key(name) == word)
    partly = (name for word in usual[:2] for name in names if word in name.lower() and not name.lower().endswith("id"))
    return next(whole, None) or next(partly, None)


def _prepare_grader(questions: list[Question]) -> str:
    """The most lenient grader that takes every answer. The questions are completed as it will ask them."""
    row, answers = questions[0].row, [answer for question in questions for answer in question.answers]
    lettered = {"A", "B"} <= {name.strip() for name, _ in row.cells}  # a and b are more often operands
    if row.has("choices") or lettered or all(re.fullmatch(r"[A-E]", answer) for answer in answers):
        GRADERS["choice"]().prepare(questions)
        return "choice"
    if not any(re.fullmatch(r"0\d+", answer) for answer in answers):  # 007 is a code, and not the number 7
        with suppress(ConfigError):
            GRADERS["number"]().prepare(questions)
            return "number"
    return "math" if any(re.search(r"\\(boxed|d?frac|sqrt|pi)\b", final_answer(each)) for each in answers) else "exact"


def most_tokens(text: str) -> int:
    """Seldom too few, and needs no tokenizer: a token for up to three Latin letters, and for each other byte."""
    return len(re.findall(rb" ?[a-zA-Z]{1,3}|.", text.encode(), re.DOTALL))
