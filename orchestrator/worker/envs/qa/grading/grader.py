"""What a grader is."""

from collections.abc import Sequence

from msgspec import Struct

from orchestrator.worker.envs.qa.question import Question


class Grader(Struct, kw_only=True, dict=True):
    """Its fields are its keys in `args`."""

    def complete(self, question: Question) -> None:
        """May change a question as it is read."""

    def prepare(self, questions: Sequence[Question]) -> None:
        """Refuse, by its row, any answer that can't be graded."""

    async def matches(self, reply: str, answer: str, question: Question) -> bool:
        raise NotImplementedError

    async def grade(self, reply: str, question: Question, notes: list[str]) -> bool:
        return any([await self.matches(reply, answer, question) for answer in question.answers])

    async def close(self) -> None:
        pass
