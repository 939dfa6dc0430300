"""The rows of `[sft]`, from any source, as JSON on disk. Memory holds 16 bytes for each."""

import gzip
import io
import json
import os
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from contracts.config.sft import SftConfig
from inflight_common.errors import ConfigError
from inflight_common.runtime.doing import doing
from inflight_common.secrets import resolve
from inflight_common.user_code import named_function

Numbered = Iterator[tuple[int, bytes]]

_FILE_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", ".gz", ".csv", ".tsv", ".txt", ".xlsx")
_FORMATS = "Give JSONL, with a JSON object on each line, or Parquet."


class Rows:
    def __init__(self, sft: SftConfig, scratch: Path, most_bytes: int) -> None:
        """A row of more than `most_bytes` is cut just past that."""
        self.source = sft.path or str(sft.function)
        self._file = tempfile.TemporaryFile(dir=scratch, prefix=".")  # noqa: SIM115 - it lasts as long as the process
        self._numbers, self._ends = array("q"), array("q", [0])
        self._unit, rows = _open(sft, most_bytes)
        for number, row in rows:
            self._numbers.append(number)
            self._ends.append(self._ends[-1] + self._file.write(row[: most_bytes + 1]))
            if not len(self) % 1000:
                doing("reading the demonstrations", len(self))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> bytes:
        return os.pread(self._file.fileno(), self._ends[index + 1] - self._ends[index], self._ends[index])

    def number(self, index: int) -> int:
        """Its line in a text file, or else its row, counted from 1."""
        return self._numbers[index]

    def place(self, index: int) -> str:
        return f"{self.source}{self._unit}{self.number(index)}"


def _open(sft: SftConfig, most_bytes: int) -> tuple[str, Numbered]:
    """What stands between the source's name and a row's number, and the rows."""
    if sft.path is None:
        return ", row ", _encoded(_generated(sft))
    path = Path(sft.path).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113, Path's raises for a long name
        if not os.path.isdir(path) and (path.is_absolute() or sft.path.lower().endswith(_FILE_SUFFIXES)):  # noqa: PTH112
            raise ConfigError(f"sft.path: there is no file {path.absolute()}. Give a file, or a Hub data set's name.")
        return ", row ", _encoded(map(_without_nulls, _data_set(sft)))
    if given := sorted(sft.model_fields_set & {"subset", "split"}):
        raise ConfigError(f"sft.{given[0]} is for a Hub data set, and {path} is a file. Remove it.")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise ConfigError(f"sft.path: can't read {path}: {error.strerror}. Check the file's permissions.") from None
    if start == b"PAR1":
        return ", row ", _encoded(map(_without_nulls, _parquet(path)))
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or path.suffix.lower() in (".csv", ".tsv"):
        raise ConfigError(f"sft.path: {path} is a spreadsheet or an archive. {_FORMATS}")
    return ":", _lines(path, start.startswith(b"\x1f\x8b"), most_bytes)


def _lines(path: Path, compressed: bool, most_bytes: int) -> Numbered:
    """Bytes that are not text pass through, so that they cost only their own row."""
    try:
        with gzip.open(path) if compressed else path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            text = io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "strict")
            for number, line in enumerate(iter(lambda: text.readline(most_bytes + 1), ""), 1):
                if number == 1 and (line.lstrip().startswith("[") or line.strip() == "{"):
                    raise ConfigError(f"sft.path: {path} is a JSON array, or indented JSON. {_FORMATS}")
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = text.readline(most_bytes)
                if line := line.strip().strip("\ufeff\x1a\0") if len(line) <= most_bytes else line:
                    yield number, line.encode(errors="surrogateescape")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ConfigError(f"sft.path: can't read {path}: {error}. Write it again, as UTF-8.") from None


def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"sft.path: {path} is not a whole Parquet file: {error} Write it again.") from None


def _data_set(sft: SftConfig) -> Any:
    import datasets

    try:
        return datasets.load_dataset(sft.path, sft.subset, split=sft.split)
    except Exception as error:  # the library has no common base for its errors
        raise ConfigError(
            f'sft.path: "{sft.path}" is no file, and can\'t be loaded as a data set: {error.__cause__ or error}. '
            "Check path, subset and split."
        ) from None


def _generated(sft: SftConfig) -> Iterator[Any]:
    function, arguments = named_function("sft.function", str(sft.function)), resolve(sft.args, "sft.args")
    try:
        yield from function(**arguments)
    except Exception as error:  # the user's code
        raise ConfigError(
            f"sft.function: {sft.function} raised {type(error).__name__}: {error}. Mend it, or check sft.args."
        ) from None


def _encoded(rows: Iterable[Any]) -> Numbered:
    return enumerate((msgspec.json.encode(row, enc_hook=str) for row in rows), 1)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column all the keys that any has, which would show in tools' schemas."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
