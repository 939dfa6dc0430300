"""JSON and JSONL. A number stays the text that it was written as, so 1.50 is not read as 1.5."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.qa.reading.rows import Row

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_COMMENT_LINE = re.compile(r"^[ \t]*(//|#).*", re.MULTILINE)
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def read(text: str, path: Path, question_column: str) -> Iterator[Row]:
    for line, value in _top_values(text, path):
        place = f"{path}:{line}"
        row = _row(place, value)
        if (inner := _rows_within(row, question_column)) is None:
            yield row
        else:
            yield from (_row(f"{place}, item {number}", item) for number, item in enumerate(inner, 1))


def _row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        raise ConfigError(f'{place}: a row must be an object, as in {{"question": ..., "answer": ...}}.')
    return Row(place, list(value.items()))


def _top_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """The items of one array, or values one after another, each with its line."""
    text = _COMMENT_LINE.sub("", text).rstrip()  # no JSON string spans lines, so this can't be part of one
    position, counted, line = 0, 0, 1
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise ConfigError(f"{path}:{last}: the array does not end with ]. Check whether the file was cut off.")
        text, position = text[:-1], text.index("[") + 1
    while (gap := _BETWEEN_ROWS.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = _DECODER.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{path}:{line}: what starts here is not valid JSON: {error.msg.removesuffix(' at')} "
                f"at line {error.lineno}, column {error.colno}. Correct or remove it."
            ) from None
        except RecursionError:
            raise ConfigError(f"{path}:{line}: this is nested too deeply. Correct or remove it.") from None
        yield line, value


def _rows_within(row: Row, question_column: str) -> list[Any] | None:
    """Some exports are one object: around a list of rows, or with a whole column under each key."""
    questions = row.get(question_column)
    if isinstance(questions, dict) and all(isinstance(column, dict) for _, column in row.cells):
        return [{name: column.get(index) for name, column in row.cells} for index in questions]
    if isinstance(questions, list) and not any(isinstance(item, dict) for item in questions):
        if any(not isinstance(column, list) or len(column) != len(questions) for _, column in row.cells):
            raise row.error("the question is a list. That takes a list of the same length under every key")
        return [{name: column[index] for name, column in row.cells} for index in range(len(questions))]
    lists = [
        value
        for _, value in row.cells
        if isinstance(value, list) and value and isinstance(value[0], dict) and _row("", value[0]).has(question_column)
    ]
    return lists[0] if len(lists) == 1 and not row.has(question_column) else None
