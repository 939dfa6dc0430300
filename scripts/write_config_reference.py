"""Write docs/config.md from the config's own definitions: `uv run scripts/write_config_reference.py [FILE]`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from contracts.config import Config
from contracts.config.schema import fields_of, kinds_of, meaning, table_in

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
INTRODUCTION = """\
# Config

<!-- Written by scripts/write_config_reference.py from contracts/config/. Edit those. -->

One config drives every process. An unknown key is an error, and so is a key that would have no effect. Paths are
relative to the folder that the command runs in. [Configuring](configuring.md) covers layers, overrides and secrets.
"""


def page() -> str:
    return "\n".join([INTRODUCTION, "## Top level\n", *_tables(Config, "", "Top level", {})])


def _tables(table: type[BaseModel], path: str, title: str, shown: dict[type[BaseModel], str]) -> Iterator[str]:
    if table in shown:
        yield f"The keys are those of {shown[table]}.\n"
        return
    shown[table] = title
    yield "| key | default | meaning |\n|---|---|---|"
    for name, field in fields_of(table).items():
        if not table_in(field.annotation):
            yield f"| `{name}` | {_default(field)} | {_cell(field)} |"
    yield ""
    for name, field in fields_of(table).items():
        if inner := table_in(field.annotation):
            inner_title = f"`[[{path}{name}]]`" if list in kinds_of(field) else f"`[{path}{name}]`"
            yield f"## {inner_title}\n"
            if field.description:
                yield f"{meaning(field)}\n"
            yield from _tables(inner, f"{path}{name}.", inner_title, shown)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default is None else f"`{json.dumps(field.default)}`"


def _cell(field: FieldInfo) -> str:
    text = meaning(field).replace("|", r"\|")
    if get_origin(field.annotation) is Literal:
        text += f" One of {', '.join(f'`{json.dumps(choice)}`' for choice in get_args(field.annotation))}."
    return text


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page())
