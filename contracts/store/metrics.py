"""`metrics/`: one JSON-lines file for each writer, merged by step when read.

A step that is redone after a crash is appended again, and its last line counts.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from contracts.store import files

Writer = Literal["trainer", "orchestrator", "eval"]
Row = dict[str, Any]


class Metrics:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, writer: Writer, step: int, values: Mapping[str, Any]) -> None:
        files.make_folder(self.path)
        line = msgspec.json.encode({"format": files.FORMAT, "step": step, **values}) + b"\n"
        with self._file(writer).open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                line = b"\n" + line  # keep clear of a line that a crash cut short
            file.write(line)
            file.flush()
            os.fsync(file.fileno())

    def read(self, writer: Writer, offset: int = 0) -> tuple[dict[int, Row], int]:
        """One writer's rows from a byte offset on, by step, and the offset to go on from."""
        try:
            with self._file(writer).open("rb") as file:
                file.seek(offset)
                data = file.read()
        except FileNotFoundError:
            return {}, offset
        whole = data[: data.rfind(b"\n") + 1]
        rows: dict[int, Row] = {}
        for line in whole.splitlines():
            try:
                row = msgspec.json.decode(line, type=Row)
                files.check_format(self._file(writer), row.pop("format"))
                rows[row["step"]] = row
            except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
                continue  # cut short by a crash; the step was written again
        return rows, offset + len(whole)

    def merged(self) -> list[Row]:
        """One row for each trained or evaluated step."""
        by_writer = {writer: self.read(writer)[0] for writer in get_args(Writer)}
        steps = sorted(by_writer["trainer"].keys() | by_writer["eval"].keys())
        return [{key: value for rows in by_writer.values() for key, value in rows.get(s, {}).items()} for s in steps]

    def _file(self, writer: Writer) -> Path:
        return self.path / f"{writer}.jsonl"
