"""Turns pydantic's findings into messages with the place, the cause and the fix."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError


def explain(
    error: ValidationError, schema: type[BaseModel], path: Path, text: str, overridden: Collection[str] = ()
) -> str:
    causes: dict[str, list[str]] = {}
    for problem in error.errors():
        location = _key_path(schema, problem["loc"])
        key = ".".join(map(str, location))
        if problem["type"] == "extra_forbidden":
            cause = f"is not a known key. {_suggestion(schema, location)}"
        elif problem["type"] == "missing":
            cause = "is missing. Add it."
        elif problem["type"] == "value_error":
            cause = str(problem["ctx"]["error"])
            key = f"{key}:" if key else ""
        elif problem["type"] == "model_type":
            cause = "should be a table of keys."
        elif problem["type"] == "list_type" and isinstance(problem["input"], dict):
            cause = f"should be a list of tables. Write [[{key}]], with two brackets."
        else:
            cause = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."
        from_flag = any(f"{flag}.".startswith(f"{key}.") for flag in overridden)
        place = "on the command line" if from_flag else f"{path}{_line_of(location, text)}"
        causes.setdefault(f"{place}: {key}".rstrip(), []).append(cause)
    return "\n".join(f"{where} {' Or it '.join(found)}" for where, found in causes.items())


def table_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next((table for inner in get_args(annotation) if (table := table_in(inner))), None)


def _key_path(schema: type[BaseModel], location: Sequence[str | int]) -> list[str | int]:
    """`location` without the names that pydantic gives to the members of a union."""
    path: list[str | int] = []
    table: type[BaseModel] | None = schema
    for part in location:
        if isinstance(part, str):
            if table is None:
                break
            table = table_in(table.model_fields[part].annotation) if part in table.model_fields else None
        path.append(part)
    return path


def _all_keys(table: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in table.model_fields.items():
        yield prefix + name
        if inner := table_in(field.annotation):
            yield from _all_keys(inner, f"{prefix}{name}.")


def _suggestion(schema: type[BaseModel], location: Sequence[str | int]) -> str:
    *parents, typed = (part for part in location if isinstance(part, str))
    tables = [(key.rpartition(".")[0], key.rpartition(".")[2]) for key in _all_keys(schema)]
    siblings = [name for table, name in tables if table == ".".join(parents)]
    if elsewhere := [table for table, name in tables if name == typed]:
        table = min(elsewhere, key=len)
        return f"It belongs {f'in [{table}]' if table else 'at the top, before any table'}."
    if close := difflib.get_close_matches(typed.lower(), siblings, n=1):
        return f"Did you mean {close[0]}?"
    return f"The keys here are: {', '.join(siblings)}."


def _line_of(location: Sequence[str | int], text: str) -> str:
    """`:N` for the line that holds a key, found by looking for its names one after the other."""
    position = None
    for index, part in enumerate(location):
        if isinstance(part, int):
            continue
        name = re.escape(part)
        pattern = rf"(?<![\w-]){name}[\"']?\s*[=.\]]"
        nth = location[index + 1] if index + 1 < len(location) else None
        if isinstance(nth, int) and len(headers := list(re.finditer(rf"{name}\s*\]\]", text))) > nth:
            position = headers[nth].start()
        elif match := re.compile(pattern).search(text, position or 0):
            position = match.start()
        else:
            return ""
    return "" if position is None else f":{text.count(chr(10), 0, position) + 1}"
