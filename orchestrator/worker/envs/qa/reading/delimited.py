"""CSV and TSV. Every cell stays text.

The `csv` module won't do: it either refuses a cell such as `"Ulysses" is by whom?`, or drops its quotes and lets an
unclosed one swallow the rows below.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.qa.reading.rows import MissingColumnsError, Row, column_key

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100


def read(text: str, path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    *head, _ = f"{text}\n".split("\n", _MOST_TITLE_LINES)
    skipped, separator = _find_header(head, path, wanted)
    records = _records(text, separator, sum(len(line) + 1 for line in head[:skipped]), skipped + 1, path)
    _, header = next(records)
    while not header[-1].strip():
        header.pop()
    for line, cells in records:
        row = Row(f"{path}:{line}", list(zip(header, [*cells, *[""] * len(header)], strict=False)))
        if any(cell.strip() for cell in cells[len(header) :]):
            raise row.error(
                f"this row has {len(cells)} cells, and the header {len(header)}. "
                f"Put a cell that holds {separator!r} in double quotes"
            )
        if not all(row.get(name).strip().casefold() == name.casefold() for name in wanted):  # the header again
            yield row


def _find_header(lines: list[str], path: Path, wanted: Sequence[str]) -> tuple[int, str]:
    """How many lines stand above the first that names all the wanted columns, and its separator."""
    candidates = [
        (index, separator, [cell.strip().strip('"') for cell in line.split(separator)])
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
        if line.strip()
    ]

    def found(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
        names = set(map(column_key, candidate[2]))
        return sum(column_key(name) in names for name in wanted), len(names - {""}) > 1

    if not candidates:
        raise ConfigError(f"{path} has no header in its first {_MOST_TITLE_LINES} lines. Remove the blank ones.")
    index, separator, names = best = max(candidates, key=found)
    if found(best)[0] < len(wanted):
        raise MissingColumnsError(f"{path}:{index + 1}", wanted, names)
    return index, separator


def _records(text: str, separator: str, position: int, line: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line, and its cells. `="007"` is how spreadsheets are told to keep a zero."""
    mark = re.escape(separator)
    padding = rf"[^\S\n{mark}]*+"
    cell = re.compile(rf'(?:{padding}=?"((?:[^"]++|"")*+)"{padding}|([^{mark}\n]*+))({mark}|\n|\Z)')
    cells: list[str] = []
    first = line
    for match in cell.finditer(text, position):
        quoted, bare, end = match.groups()
        if quoted is None and bare.lstrip().startswith('"') and bare.count('"') % 2:
            raise ConfigError(
                f"{path}:{line}: the quote that opens {bare!r:.40} is not closed at the end of a cell. "
                "Close it, and double any quote inside the cell."
            )
        cells.append(bare if quoted is None else re.sub(r'^="(.*)"$', r"\1", quoted.replace('""', '"')))
        line += match[0].count("\n")
        if end != separator:
            yield first, cells
            cells, first = [], line
