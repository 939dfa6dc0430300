"""Graders that compare values."""

import asyncio
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Literal

from loguru import logger
from msgspec import Meta

from inflight_grading.marks import final_answer
from inflight_grading.notation import plain_number, read_terms
from inflight_grading.values import states_value
from orchestrator.worker.envs.qa.grading.grader import Grader
from orchestrator.worker.envs.qa.question import Question
from orchestrator.worker.envs.qa.reading.rows import Row

Tolerance = Annotated[float, Meta(ge=0, lt=1)]  # relative


class Number(Grader):
    tolerance: Tolerance = 0
    decimal_mark: Literal[".", ","] | None = None

    def prepare(self, questions: Sequence[Question]) -> None:
        unreadable: dict[str, tuple[Row, str]] = {}  # by decimal mark, the first answer that is no number with it
        telling, unsure = set[str](), None
        for row, answer in ((question.row, answer) for question in questions for answer in question.answers):
            values = {mark: _answer_value(answer, mark) for mark in ".,"}
            readable = [mark for mark in values if values[mark] is not None]
            unreadable = dict.fromkeys(values.keys() - readable, (row, answer)) | unreadable
            telling.update(readable if len(readable) == 1 else ())
            if not unsure and values["."] != values[","] and "," in answer:
                unsure = row.place, answer
        if self.decimal_mark is None:
            self.decimal_mark = "," if telling == {","} else "."
            if unsure and not telling:
                advice = 'Set decimal_mark in args to "," if that is wrong, or to "." to confirm it.'
                logger.warning("{}: the comma in {!r:.40} marks thousands. {}", *unsure, advice)
        if self.decimal_mark in unreadable:
            row, answer = unreadable[self.decimal_mark]
            raise row.error(
                f'the answer {answer!r:.80} is not a number with the decimal mark "{self.decimal_mark}". '
                "Correct it, or set decimal_mark or another grader in args"
            )

    async def matches(self, reply: str, answer: str, question: Question) -> bool:
        mark = self.decimal_mark or "."
        return await asyncio.wrap_future(
            states_value(reply, final_answer(answer), tolerance=self.tolerance, decimal_mark=mark)
        )


class Math(Grader):
    tolerance: Tolerance = 0

    async def matches(self, reply: str, answer: str, question: Question) -> bool:
        return await asyncio.wrap_future(states_value(reply, final_answer(answer), tolerance=self.tolerance))


def _answer_value(answer: str, mark: str) -> Fraction | None:
    if answer.isdecimal():  # the common case, in files of millions of rows
        return plain_number(answer)
    terms = read_terms(final_answer(answer), mark)
    is_bare = len(terms) == 1 and not terms[0].left and terms[0].unit in ("", "%")
    return plain_number(terms[0].value) if is_bare else None
