"""Reads the `difficulty` column of an environment's training examples."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from inflight_common.errors import ConfigError
from orchestrator.protocol.levels import MOST_LEVELS, Levels
from orchestrator.worker.envs.interface import Examples
from orchestrator.worker.reading import is_table, source_of, would_overrun

_COLUMN = "difficulty"
_READING_S = 60
_OR_FIX = 'or set orchestrator.curriculum.difficulty = "fixed".'


def read_levels(examples: Examples) -> Levels | None:
    """None if the examples have no such column."""
    indices: dict[float, int] = {}  # in the order in which they were met
    found, missing = bytearray(), None
    for position, cell in enumerate(_column(examples)):
        if cell is None:
            missing = position if missing is None else missing
            continue
        index = indices.setdefault(_number(cell, position), len(indices))
        if index == MOST_LEVELS:
            raise ConfigError(f"its {_COLUMN} has over {MOST_LEVELS} values. Round them to a few levels, {_OR_FIX}")
        found.append(index)
    if not found:
        return None
    if missing is not None:
        raise ConfigError(f"the example at position {missing} has no {_COLUMN}, as others do. Fill it in, {_OR_FIX}")
    values = tuple(sorted(indices))
    return Levels(values, bytes(found.translate(bytes(map(values.index, indices)).ljust(256, b"\0"))))


def _column(examples: Examples) -> Iterable[Any]:
    """A list of examples may give its `difficulties` without making the rows."""
    source = source_of(examples)
    for each in (examples, source):
        column: Iterable[Any] | None = getattr(each, "difficulties", None)
        if column is not None:
            return column
    if is_table(source):
        cells: list[Any] = source.select_columns(_COLUMN)[:][_COLUMN] if _COLUMN in source.column_names else []
        return cells
    if isinstance(source, list | tuple) or (len(examples) and _COLUMN in examples[0]):
        return _row_by_row(examples)
    return ()


def _row_by_row(examples: Examples) -> Iterator[Any]:
    started = time.monotonic()
    for position in range(len(examples)):
        if would_overrun(started, position, len(examples), _READING_S):
            raise ConfigError(
                f"making every example to read its {_COLUMN} would take over {_READING_S} seconds. "
                f"Make them with inflight_rl.env.ByLevel, {_OR_FIX}"
            )
        yield examples[position].get(_COLUMN)


def _number(cell: Any, position: int) -> float:
    try:
        if math.isfinite(number := float(cell)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(
        f"the {_COLUMN} of the example at position {position} is {cell!r:.80}. "
        f"Make it a number that rises with the difficulty, {_OR_FIX}"
    )
