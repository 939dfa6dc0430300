"""Tells a file's format, and reads the formats that libraries read."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from inflight_common.errors import ConfigError
from inflight_common.text import decode, without_fence
from orchestrator.worker.envs.qa.reading import delimited, objects
from orchestrator.worker.envs.qa.reading.rows import Row

_BATCH_ROWS = 1024
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_file(path: Path, wanted: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`wanted` are the question's and the answer's column."""
    try:
        data = path.expanduser().read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"can't read {path.absolute()}: {cause}. Check the path in args.") from None
    if data.startswith(_SPREADSHEET_STARTS):
        raise ConfigError(f'{path} is a workbook or an archive. Save the questions as "CSV UTF-8".')
    if data.startswith(b"PAR1"):
        return _read_parquet(data, path)
    text = decode(data, path, encoding, 'Save it as UTF-8, or name its encoding in args, as in encoding = "cp1251"')
    text = without_fence(text)
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if not text.strip():
        return iter(())
    if suffixes & {".json", ".jsonl"} or (text.lstrip()[0] in "[{" and not suffixes & {".csv", ".tsv"}):
        return objects.read(text, path, wanted[0])
    return delimited.read(text, path, wanted)


def read_dataset(name: str, subset: str | None, split: str) -> Iterator[Row]:
    import datasets

    try:
        table = datasets.load_dataset(name, subset, split=split).with_format("arrow")[:]
    except Exception as error:  # the library has no common base for its errors
        raise ConfigError(
            f"can't load the data set {name}: {error.__cause__ or error}. Check dataset, subset and split in args."
        ) from None
    return _arrow_rows(table, f"{name}, {split}")


def _read_parquet(data: bytes, path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        return _arrow_rows(pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(), str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is not a whole Parquet file: {error} Write it again.") from None


def _arrow_rows(table: Any, source: str) -> Iterator[Row]:
    import pyarrow

    def values(column: Any) -> list[Any]:
        if not pyarrow.types.is_floating(column.type):
            return list(column.to_pylist())
        # Arrow spells 42.0 as 42, and a float32's 0.1 as 0.1.
        return [None if text == "nan" else text for text in column.cast(pyarrow.string()).to_pylist()]

    names = table.column_names
    batches = (zip(*map(values, batch.columns), strict=True) for batch in table.to_batches(_BATCH_ROWS))
    for number, cells in enumerate(chain.from_iterable(batches), 1):
        yield Row(f"{source}, row {number}", list(zip(names, cells, strict=True)))
