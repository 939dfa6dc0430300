"""A row, as a question with its accepted answers."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from contracts import limits
from contracts.records import Message
from inflight_common.images import ImageError, image, image_bytes, opened
from orchestrator.worker.envs.qa.reading.rows import MissingColumnsError, Row


class ImageCell(NamedTuple):
    """A file is read again when it is wanted, so that a data set's images need not fit the memory."""

    source: Any
    folder: Path
    digest: str


@dataclass(slots=True)
class Question:
    row: Row
    messages: list[Message]  # the last one asks
    answers: list[str]  # any of them is right
    images: tuple[ImageCell, ...] = ()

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

    def read_images(self, column: str, folder: Path) -> None:
        """Only their headers are checked, which keeps loading quick."""
        if not self.row.has(column):
            names = [name for name, _ in self.row.cells]
            raise self.row.error(f"there is no column {column!r}, only {names!r:.200}. Correct image_column in args")
        cell = self.row.get(column)
        cells = [
            each.strip() if isinstance(each, str) else each for each in (cell if isinstance(cell, list) else [cell])
        ]
        try:
            for source in filter(None, cells):
                with opened(content := image_bytes(source, folder), limits.in_force.image_megapixels):
                    self.images += (ImageCell(source, folder, hashlib.sha256(content).hexdigest()),)
        except ImageError as error:
            raise self.row.error(str(error)) from None

    @property
    def prompt(self) -> list[Message]:
        """The messages, with the images before the text of the last."""
        if not self.images:
            return self.messages
        *earlier, last = self.messages
        parts = [image(image_bytes(each.source, each.folder)) for each in self.images]
        return [*earlier, {**last, "content": [*parts, {"type": "text", "text": last["content"]}]}]

    @property
    def text(self) -> str:
        return "\n\n".join(message["content"] for message in self.messages)
