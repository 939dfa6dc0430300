"""What a grader is, and where in a reply the answer stands."""

import re
import unicodedata
from collections.abc import Sequence

from msgspec import Struct

from orchestrator.envs.qa.question import Question


class Grader(Struct, kw_only=True, dict=True):
    """Its fields are its keys in `args`."""

    def prepare(self, questions: Sequence[Question]) -> None:
        """Refuse, by its row, any answer that can't be graded. May complete the questions."""

    def matches(self, reply: str, answer: str, question: Question) -> bool:
        raise NotImplementedError

    async def grade(self, reply: str, question: Question, notes: list[str]) -> bool:
        return any(self.matches(reply, answer, question) for answer in question.answers)

    async def close(self) -> None:
        pass


def after_thinking(reply: str) -> str:
    """Nothing, if the thinking was cut off."""
    said = reply.rpartition("</think>")[2]
    return "" if "<think>" in said else said.strip()


def marked(text: str) -> str:
    """What the last \\boxed{}, <answer> tag or #### marks as the answer. Where none does, the whole text."""
    if (start := text.rfind("\\boxed{")) >= 0:
        depth = 0
        for brace in re.compile("[{}]").finditer(text, start):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return re.sub(r"^\\text\w*\{([^{}]*)\}$", r"\1", text[start + len("\\boxed{") : brace.start()].strip())
    tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>|(?m:^#### ([^\n]*))\s*\Z", text, re.DOTALL)
    return "".join(tagged[-1]).strip() if tagged else text


def plain(text: str, case_sensitive: bool = False) -> str:
    """Without what makes no difference to an answer: spacing, a full stop, and quotes or bold type around it."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    text = re.sub(r"""^(\*\*|["'`])(.+)\1(\.?)$""", r"\2\3", text)
    text = re.sub(r"(?<=[^.])\.$", "", text)
    return text if case_sensitive else text.casefold()
