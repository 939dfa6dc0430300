"""`metrics/`: one JSON-lines file for each writer, with a line a step, merged by step when read."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from contracts.store import checked_json, files
from contracts.store.quarantine import quarantine

Writer = Literal["trainer", "orchestrator", "eval"]
WRITERS: tuple[Writer, ...] = get_args(Writer)
Row = dict[str, Any]

_TAIL_BYTES = 2**14


class Metrics:
    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, writer: Writer) -> Path:
        return self.path / f"{writer}.jsonl"

    def append(self, writer: Writer, step: int, values: Mapping[str, Any]) -> None:
        self._drop_torn_end(writer)
        files.append(self.file(writer), [checked_json.line({"step": step, **values})])

    def end(self, writer: Writer) -> int:
        """The offset from which `read` gives only rows that are yet to come."""
        data, start = self._tail(writer, _TAIL_BYTES)
        return start + data.rfind(b"\n") + 1

    def read(self, writer: Writer, offset: int = 0, about_bytes: int = -1) -> tuple[dict[int, Row], int]:
        """One writer's rows from a byte offset on, by step, and the offset to go on from. By default, all of them."""
        data = self._bytes(writer, offset, about_bytes)
        return {row["step"]: row for row, _ in self._rows(writer, data, offset)}, offset + data.rfind(b"\n") + 1

    def last(self, writer: Writer) -> Row | None:
        """The newest whole row. It takes no longer in a long run."""
        size = _TAIL_BYTES
        while True:
            data, start = self._tail(writer, size)
            rows = [row for row, _ in self._rows(writer, data, start)]
            if rows or not start:
                return rows[-1] if rows else None
            size *= 4

    def last_step(self, writer: Writer) -> int:
        row = self.last(writer)
        return row["step"] if row else 0

    def merged(self) -> list[Row]:
        """One row for each trained or evaluated step."""
        by_writer = {writer: self.read(writer)[0] for writer in WRITERS}
        steps = sorted(by_writer["trainer"].keys() | by_writer["eval"].keys())
        merged = [{key: value for rows in by_writer.values() for key, value in rows.get(s, {}).items()} for s in steps]
        phase = "rl"  # which older runs don't name. An evaluation before any step belongs to the first one's phase
        for row in reversed(merged):
            phase = row.setdefault("phase", "rl" if "loss" in row else phase)
        return merged

    def cut(self, writer: Writer, step: int) -> None:
        """Leave only the whole rows up to `step`."""
        rows = self._rows(writer, self._bytes(writer, 0), 0)
        files.replace_file(self.file(writer), [line for row, line in rows if row["step"] <= step])

    def _drop_torn_end(self, writer: Writer) -> None:
        path = self.file(writer)
        if path.exists() and (end := self.end(writer)) < path.stat().st_size:
            quarantine(self.path.parent, [path], f"{path} ends in a torn line, which is dropped.", leave=True)
            files.replace_file(path, [self._bytes(writer, 0)[:end]])

    def _rows(self, writer: Writer, data: bytes, offset: int) -> Iterator[tuple[Row, bytes]]:
        path = self.file(writer)
        for line in data.split(b"\n")[:-1]:  # what follows the last newline is still being written, or torn
            row = checked_json.decode_line(line, path, offset)
            if row is not None and isinstance(row.get("step"), int):
                yield row, line + b"\n"
            offset += len(line) + 1

    def _tail(self, writer: Writer, size: int) -> tuple[bytes, int]:
        """The file from the start of a line near its end, and that offset."""
        path = self.file(writer)
        while (start := (path.stat().st_size if path.exists() else 0) - size) > 0:
            skipped, newline, data = self._bytes(writer, start).partition(b"\n")
            if newline:
                return data, start + len(skipped) + 1
            size *= 4
        return self._bytes(writer, 0), 0

    def _bytes(self, writer: Writer, offset: int, about_bytes: int = -1) -> bytes:
        try:
            with self.file(writer).open("rb") as file:
                file.seek(offset)
                return file.read(about_bytes) + file.readline()
        except FileNotFoundError:
            return b""
