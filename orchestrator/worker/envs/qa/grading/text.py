"""Graders that compare text."""

import asyncio
import re
from collections.abc import Sequence

from inflight_common.errors import ConfigError
from inflight_grading import bounded
from inflight_grading.marks import marked_text, plain
from orchestrator.worker.envs.qa.grading.grader import Grader
from orchestrator.worker.envs.qa.question import Question

# What a word processor makes of quotes and dashes, which a model does not type that way.
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---", "\u200b\ufeff")


class Exact(Grader):
    case_sensitive: bool = False

    async def matches(self, reply: str, answer: str, question: Question) -> bool:
        wanted, *given = (
            plain(text.translate(_AS_TYPED), self.case_sensitive)
            for text in (answer, reply, marked_text(reply))
            if text
        )
        return wanted in given


class Regex(Grader):
    """Each answer is a pattern to search the reply for. Or else `pattern` picks out what must equal the answer."""

    pattern: str | None = None
    case_sensitive: bool = False

    def prepare(self, questions: Sequence[Question]) -> None:
        patterns = ((question.row.place, answer) for question in questions for answer in question.answers)
        for place, pattern in [("args", self.pattern)] if self.pattern else patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ConfigError(f"{place}: {pattern!r} is not a regular expression: {error}. Correct it.") from None

    async def matches(self, reply: str, answer: str, question: Question) -> bool:
        # Many an innocent pattern backtracks for years on some text.
        searching = bounded.verdict("inflight_grading.patterns:found", reply, answer, self.pattern, self.case_sensitive)
        return await asyncio.wrap_future(searching)
