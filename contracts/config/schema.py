"""What the config's classes say about their keys, for messages, editors, starters and the reference page."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from contracts.config.run import Config
from inflight_common.text import Key as Key


def dotted(key: Sequence[str | int]) -> str:
    return ".".join(map(str, key))


def holds(values: Any, key: Key) -> bool:
    for part in key:
        inner = dict(enumerate(values)) if isinstance(values, list) else values
        if not isinstance(inner, dict) or part not in inner:
            return False
        values = inner[part]
    return True


def value_at(values: Any, key: Key) -> Any:
    return reduce(getitem, key, values)


def table_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next((table for inner in get_args(annotation) if (table := table_in(inner))), None)


def fields_of(table: type[BaseModel]) -> dict[str, FieldInfo]:
    """By the names that users write."""
    return {field.alias or name: field for name, field in table.model_fields.items()}


def all_keys(table: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in fields_of(table).items():
        yield prefix + name
        if inner := table_in(field.annotation):
            yield from all_keys(inner, f"{prefix}{name}.")


def field_at(key: Sequence[str | int], table: type[BaseModel] | None = Config) -> FieldInfo | None:
    """None for an unknown key, and for one inside a free table such as `args`. Positions in lists are skipped."""
    field = None
    for name in (part for part in key if isinstance(part, str) and not part.isdecimal() and part != "+"):
        if table is None or (field := fields_of(table).get(name)) is None:
            return None
        table = table_in(field.annotation)
    return field


def kinds_of(field: FieldInfo) -> set[Any]:
    """The types that a key takes, such as `{list, NoneType}`."""

    def kinds(annotation: Any) -> set[Any]:
        origin, inner = get_origin(annotation), get_args(annotation)
        if origin in (Union, UnionType, Annotated):
            return {kind for each in (inner[:1] if origin is Annotated else inner) for kind in kinds(each)}
        return {origin or annotation}

    return kinds(field.annotation)


def header(path: str, schema: type[BaseModel] = Config) -> str:
    field = field_at(path.split("."), schema)
    return f"[[{path}]]" if field and list in kinds_of(field) else f"[{path}]"


def is_optional(field: FieldInfo | None) -> bool:
    return field is not None and NoneType in kinds_of(field)


def meaning(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    # A file may be one layer of several, and so lack anything but an environment's id.
    del schema["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "inflight-rl config"}
