"""A row of any source, and how its columns are named."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from inflight_common.errors import ConfigError


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Names match whatever their case, spaces, dashes and underscores."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", name).casefold()


class MissingColumnsError(ConfigError):
    def __init__(self, place: str, wanted: Sequence[str], present: Iterable[str]) -> None:
        self.present = [name.strip() for name in present]  # the columns that there are
        missing = [name for name in wanted if column_key(name) not in map(column_key, self.present)]
        super().__init__(
            f"{place}: there is no column {' or '.join(map(repr, missing))}, only {self.present!r:.200}. "
            "Name the columns so, or set question_column and answer_column in args."
        )


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # for errors: the file and its line
    cells: Sequence[tuple[str, Any]]

    def has(self, column: str) -> bool:
        return any(column_key(name) == column_key(column) for name, _ in self.cells)

    def get(self, column: str) -> Any:
        values = [value for name, value in self.cells if column_key(name) == column_key(column)]
        if len(values) > 1:
            raise self.error(f"there are {len(values)} columns named {column!r}. Rename all but one")
        return values[0] if values else None

    def is_blank(self) -> bool:
        return all(value is None or (isinstance(value, str) and not value.strip()) for _, value in self.cells)

    def text(self, value: object, what: str) -> str:
        """A cell, or an item of one, as the text that it was written as."""
        if isinstance(value, list | dict | bytes):
            raise self.error(f"the {what} is {value!r:.80}. It must be text or a number")
        text = str(value).lower() if isinstance(value, bool) else str(value).strip()
        if value is None or not text:
            raise self.error(f"the {what} is empty. Fill it in, or remove the row")
        if re.search("[\ud800-\udfff]", text):
            raise self.error(f"the {what} holds half of a surrogate pair, which is not text. Remove it")
        return text

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.place}: {problem}.")
