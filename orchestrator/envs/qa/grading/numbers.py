"""Graders that compare values."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Literal

from loguru import logger
from msgspec import Meta

from orchestrator.envs.interface import DeadlineError
from orchestrator.envs.qa.grading.grader import Grader, marked
from orchestrator.envs.qa.question import Question

_OTHER_MARK = {".": ",", ",": "."}
_DIGITS = r"(?:\d{1,3}(?:[ '\u2019\xa0\u202f]\d{3})+(?!\d)|\d+|\.\d+)(?:[.,]\d+)*"
_NUMBER = re.compile(rf"(?<![\w.])([-+]?)[$€£¥]?({_DIGITS})([eE][-+]?\d{{1,3}}(?!\d))?(?: ?/ ?(\d+))?")
_MOST_DIGITS = 1000
_MATH_TIMEOUT_S = 5


class Number(Grader):
    """The last number of the reply."""

    tolerance: Annotated[float, Meta(ge=0, lt=1)] = 0  # relative
    decimal_mark: Literal[".", ","] | None = None

    def prepare(self, questions: Sequence[Question]) -> None:
        answers = [(question.row, answer) for question in questions for answer in question.answers]
        if self.decimal_mark is None:
            readings = [(_answer_value(answer, "."), _answer_value(answer, ",")) for _, answer in answers]
            telling = ["." if comma is None else "," for point, comma in readings if (point is None) != (comma is None)]
            self.decimal_mark = "," if telling and "." not in telling else "."
            unsure = [each for each, (a, b) in zip(answers, readings, strict=True) if a != b and "," in each[1]]
            if unsure and not telling:
                advice = 'Set decimal_mark in args to "," if that is wrong, or to "." to confirm it.'
                logger.warning(
                    "{}: the comma in {!r:.40} marks thousands. {}", unsure[0][0].place, unsure[0][1], advice
                )
        for row, answer in answers:
            if _answer_value(answer, self.decimal_mark) is None:
                raise row.error(
                    f'the answer {answer!r:.80} is not a number with the decimal mark "{self.decimal_mark}". '
                    "Correct it, or set decimal_mark or another grader in args"
                )

    def matches(self, reply: str, answer: str, question: Question) -> bool:
        mark = self.decimal_mark or "."
        wanted, found = _answer_value(answer, mark), list(_NUMBER.finditer(_unadorned(reply)))
        if wanted is None or not found:
            return False
        given = _value(found[-1], mark)
        given = _value(found[-1], _OTHER_MARK[mark]) if given is None else given
        return given is not None and abs(given - wanted) <= Fraction(str(self.tolerance)) * abs(wanted)


class Math(Grader):
    def matches(self, reply: str, answer: str, question: Question) -> bool:
        import math_verify
        from math_verify.errors import TimeoutException

        wanted, given = marked(answer).strip("$ "), marked(reply)
        # In prose, math-verify finds the answer. In a bare formula it would find a mere part, the 2 of 2\sqrt{3}.
        is_prose = given == reply and re.search(r"\$|\\[(\[]|(?<![\\a-zA-Z])[a-zA-Z]{2,}[ :]", reply)
        try:
            gold, guess = (
                math_verify.parse(text, parsing_timeout=_MATH_TIMEOUT_S, raise_on_error=True)
                for text in (f"\\boxed{{{wanted}}}", reply if is_prose else f"\\boxed{{{given.strip('$. ')}}}")
            )
            return bool(math_verify.verify(gold, guess, timeout_seconds=_MATH_TIMEOUT_S, raise_on_error=True))
        except TimeoutException:  # a BaseException, which would end the worker
            raise DeadlineError(f"math-verify took over {_MATH_TIMEOUT_S} s on {given[-200:]!r}") from None


def _unadorned(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", marked(text))
    return text.replace("\u2212", "-").replace("{,}", ",").replace("\\$", "$")


def _answer_value(answer: str, mark: str) -> Fraction | None:
    found = _NUMBER.fullmatch(_unadorned(answer).strip("%$€£¥ \xa0\u202f"))
    return _value(found, mark) if found else None


def _value(found: re.Match[str], mark: str) -> Fraction | None:
    sign, digits, exponent, divisor = found.groups("")
    whole, _, decimals = digits.partition(mark)
    if len(found[0]) > _MOST_DIGITS or not re.fullmatch(r"\d*", decimals) or not int(divisor or 1):
        return None
    if not re.fullmatch(r"\d*|[1-9]\d{0,2}(\D\d{3})+", whole):
        return None
    whole = re.sub(r"\D", "", whole)
    return Fraction(f"{sign}{whole or 0}.{decimals or 0}{exponent}") / int(divisor or 1)
