"""A row, as a question with its accepted answers."""

from dataclasses import dataclass

from contracts.records import Message
from orchestrator.worker.envs.qa.reading.rows import MissingColumnsError, Row


@dataclass(slots=True)
class Question:
    row: Row
    messages: list[Message]  # the last one asks
    answers: list[str]  # any of them is right

    @classmethod
    def read(cls, row: Row, question_column: str, answer_column: str) -> "Question":
        if not (row.has(question_column) and row.has(answer_column)):
            raise MissingColumnsError(row.place, [question_column, answer_column], (name for name, _ in row.cells))
        asked, answer = row.get(question_column), row.get(answer_column)
        turns = asked if isinstance(asked, list) and asked else [{"role": "user", "content": asked}]
        if not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in turns):
            raise row.error("the question must be text, or a list of messages with a role and a content")
        messages = [{"role": turn["role"], "content": row.text(turn.get("content"), "question")} for turn in turns]
        answers = (answer or [None]) if isinstance(answer, list) else [answer]
        return cls(row, messages, [row.text(each, "answer") for each in answers])

    @property
    def text(self) -> str:
        return "\n\n".join(message["content"] for message in self.messages)
