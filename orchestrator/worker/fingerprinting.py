"""Hashes the examples and the code that a worker loaded."""

import re
import time
import zlib
from collections.abc import Iterable, Mapping, Set
from hashlib import blake2b
from typing import Any

import msgspec

from orchestrator.protocol.fingerprints import CONTENT_BYTES, ID_BYTES, Fingerprints, Rows, each_content
from orchestrator.worker.code_digest import code_digests
from orchestrator.worker.envs.interface import Examples
from orchestrator.worker.reading import is_table, source_of, would_overrun

_SAMPLED_ROWS = 16
_BATCH_ROWS = 1024
_STORED_S, _ON_DEMAND_S = 600, 5  # the longest that reading every row may take
_ENCODER = msgspec.msgpack.Encoder(order="sorted")


def fingerprint(
    env: object, env_id: str, train: Examples, evaluated: Examples, evaluated_count: int, *, every_row: bool
) -> Fingerprints:
    rows = Rows(len(train), _sample(train))
    if every_row and rows.sample:
        rows.contents, rows.ids = _hashes(train, len(train))
    held_out = _hashes(evaluated, evaluated_count)[0] if every_row and evaluated_count and _sample(evaluated) else b""
    return Fingerprints(rows, held_out, code_digests(env, env_id))


def overlap(train: Examples, held_out: Examples, count: int) -> int:
    """How many of the first `count` held-out examples are known to be among the training ones."""
    unseen = list(each_content(_hashes(held_out, count)[0]))
    shared = set(unseen).intersection(each_content(_hashes(train, len(train))[0]))
    return sum(content in shared for content in unseen)


def _sample(examples: Examples) -> bytes:
    source, count = source_of(examples), len(examples)
    positions = sorted({index * count // _SAMPLED_ROWS for index in range(_SAMPLED_ROWS)}) if count else []
    first, again = (_hash_rows(source[position] for position in positions) for _ in range(2))
    return first[0] if first == again else b""


def _hashes(examples: Examples, count: int) -> tuple[bytes, bytes]:
    """Of the first `count` rows. Both are empty if that would take too long, as with rows made on demand."""
    source = source_of(examples)
    is_stored = is_table(source) or isinstance(source, list | tuple) or getattr(source, "is_stored", False)
    limit_s = _STORED_S if is_stored else _ON_DEMAND_S
    contents, ids, start, size, started = bytearray(), bytearray(), 0, _SAMPLED_ROWS, time.monotonic()
    while start < count:
        if would_overrun(started, start, count, limit_s):
            return b"", b""
        end = min(start + size, count)
        rows: Iterable[Any]
        if is_table(source):  # a slice comes as columns, many times quicker than row by row
            columns = source[start:end]
            rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        else:
            rows = (source[position] for position in range(start, end))
        more_contents, more_ids = _hash_rows(rows)
        contents += more_contents
        ids += more_ids
        start, size = end, min(2 * size, _BATCH_ROWS)
    return bytes(contents), bytes(ids)


def _hash_rows(rows: Iterable[Any]) -> tuple[bytes, bytes]:
    contents, ids = [], []
    for row in rows:
        name = None
        if isinstance(row, dict | Mapping):
            # An id is often the position. And a table fills in None for a column that only other rows have.
            name = row.get("example_id")
            row = {key: value for key, value in row.items() if key != "example_id" and value is not None} or name
        try:
            encoded = _ENCODER.encode(row)
        except (TypeError, ValueError, OverflowError, RecursionError):
            encoded = ascii(_plain(row)).encode()
        contents.append(blake2b(encoded, digest_size=CONTENT_BYTES).digest())
        ids.append(zlib.crc32(ascii(name).encode()).to_bytes(ID_BYTES, "little"))
    return b"".join(contents), b"".join(ids)


def _plain(value: Any, depth: int = 16) -> Any:
    """Anything, as what is the same in every process: no address, no order of a set, no array that is cut short."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if not depth or callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Mapping | Set):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(ascii(_plain(item, depth - 1)) for item in items)
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if hasattr(value, "tolist"):  # an array or a tensor
        return _plain(value.tolist(), depth - 1)
    if hasattr(value, "tobytes"):  # an image
        return blake2b(value.tobytes()).digest()
    if fields := getattr(value, "__dict__", None):
        return _plain({name: field for name, field in fields.items() if not name.startswith("_")}, depth - 1)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
