"""Rollouts as a Parquet or JSONL file in which every row has the same types, whatever its environment."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from contracts.records import Message
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, DamagedFileError
from inflight_rl.data.messages import as_text, content_text
from inflight_rl.data.output import json_line, replacing, table_format
from inflight_rl.data.rows import rollout_rows

Row = dict[str, Any]

_ROW_GROUP_BYTES = 64 * 2**20
_CONVERTED_AT_ONCE = 128  # rows; as Python objects, their tokens take ten times the room

_MESSAGE = pa.struct(dict.fromkeys(["role", "content", "tool_calls", "tool_call_id", "extra"], pa.string()))
_CALL = pa.struct(
    {
        "prompt_ids": pa.list_(pa.int32()),
        "completion_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "kept_ids": pa.list_(pa.list_(pa.int32())),
        "version": pa.int64(),
        "end_version": pa.int64(),
        "temperature": pa.float64(),
        "finish_reason": pa.string(),
    }
)
_COLUMNS = {
    "step": pa.int64(),
    "env": pa.string(),
    "example_id": pa.string(),
    "group_id": pa.int64(),
    "rollout_id": pa.string(),
    **dict.fromkeys(["reward", "advantage"], pa.float64()),
    **dict.fromkeys(["masked", "truncated", "timed_out"], pa.bool_()),
    **dict.fromkeys(["start_version", "end_version", "num_calls"], pa.int64()),
    **dict.fromkeys(["prompt_tokens", "completion_tokens", "tool_errors"], pa.int64()),
    **dict.fromkeys(["started_at", "duration_s", "generation_s"], pa.float64()),
    "role": pa.string(),
    "episode": pa.int64(),
    "messages": pa.list_(_MESSAGE),
}


def write_rollouts(folder: RunFolder, out: Path, steps: Sequence[int], *, tokens: bool) -> int:
    """Write the format that `out` is named for. Returns the number of rows."""
    suffix = table_format(out)
    if not steps:
        raise ConfigError(f"{folder.path} has no batch yet. Train for a step first.")
    rows = map(_uniform, rollout_rows(folder, steps, tokens=tokens))
    with replacing(out) as staged:
        if suffix == ".jsonl":
            return _write_jsonl(rows, staged)
        return write_parquet(rows, staged, _schema(_component_names(folder, steps), tokens))


def _uniform(row: Row) -> Row:
    messages = [_message(each) for each in row["messages"]]
    return row | {"example_id": str(row["example_id"]), "role": row["role"] or "", "messages": messages}


def _message(message: Message) -> dict[str, str]:
    """Text only: `datasets` types a JSONL file by its first 10 MB, where nulls and empty lists tell it nothing."""
    extra = {key: value for key, value in message.items() if key not in _MESSAGE.names[:-1] and value is not None}
    return {
        "role": as_text(message.get("role")),
        "content": content_text(message.get("content")),
        "tool_calls": as_text(message.get("tool_calls") or None),
        "tool_call_id": as_text(message.get("tool_call_id")),
        "extra": as_text(extra or None),
    }


def _write_jsonl(rows: Iterable[Row], path: Path) -> int:
    count = 0
    with path.open("wb") as file:
        for row in rows:
            file.write(json_line(row | {"components": as_text(row["components"])}))
            count += 1
    return count


def _component_names(folder: RunFolder, steps: Sequence[int]) -> list[str]:
    names: set[str] = set()
    for step in steps:
        with suppress(DamagedFileError, FileNotFoundError):  # reading its rows will say why
            for group in folder.batches.summaries(step):
                names.update(*(rollout.components for rollout in group.rollouts))
    return sorted(names)


def _schema(components: list[str], tokens: bool) -> Any:
    columns = dict(_COLUMNS)
    # Parquet has no empty struct.
    columns["components"] = pa.struct(dict.fromkeys(components or ["(none)"], pa.float64()))
    if tokens:
        columns["calls"] = pa.list_(_CALL)
    return pa.schema(columns)


def write_parquet(rows: Iterable[Row], path: Path, schema: Any) -> int:
    count, held_bytes, held, remaining = 0, 0, [], iter(rows)
    with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while some := list(islice(remaining, _CONVERTED_AT_ONCE)):
            held.append(pa.RecordBatch.from_pylist(some, schema))
            count, held_bytes = count + len(some), held_bytes + held[-1].nbytes
            if held_bytes > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held))
                held_bytes, held = 0, []
        if held:
            writer.write_table(pa.Table.from_batches(held))
    return count
