"""Graders that compare text."""

import re
from collections.abc import Sequence

from contracts.errors import ConfigError
from orchestrator.envs.qa.grading.grader import Grader, marked, plain
from orchestrator.envs.qa.question import Question


class Exact(Grader):
    case_sensitive: bool = False

    def matches(self, reply: str, answer: str, question: Question) -> bool:
        wanted = plain(answer, self.case_sensitive)
        return any(plain(given, self.case_sensitive) == wanted for given in (reply, marked(reply)))


class Regex(Grader):
    """Each answer is a pattern to search the reply for. Or else `pattern` picks out what must equal the answer."""

    pattern: str | None = None
    case_sensitive: bool = False

    def prepare(self, questions: Sequence[Question]) -> None:
        patterns = [(question.row.place, answer) for question in questions for answer in question.answers]
        for place, pattern in [("args", self.pattern)] if self.pattern else patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ConfigError(f"{place}: {pattern!r} is not a regular expression: {error}. Correct it.") from None

    def matches(self, reply: str, answer: str, question: Question) -> bool:
        found = list(re.finditer(self.pattern or answer, reply, re.NOFLAG if self.case_sensitive else re.IGNORECASE))
        if not (self.pattern and found):
            return bool(found)
        given = next((group for group in found[-1].groups() if group is not None), found[-1][0])
        return plain(given, self.case_sensitive) == plain(answer, self.case_sensitive)
