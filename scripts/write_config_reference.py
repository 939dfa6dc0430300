"""Write docs/config.md from the config's own definitions: `uv run scripts/write_config_reference.py [FILE]`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from contracts.config import Config
from contracts.config.schema import all_keys, field_at, fields_of, header, meaning, table_in

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
INTRODUCTION = """\
# Config

<!-- Written by scripts/write_config_reference.py from contracts/config/. Edit those. -->

This page lists every key of the config, the one TOML file that drives every process of a run. This one trains a small
model on a shipped environment for 30 steps, and evaluates it every 10:

```toml
output_dir = "runs/first"
max_steps = 30

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[orchestrator]
batch_size = 32
sampling = { max_tokens = 8 }
eval = { interval = 10, num_examples = 32 }

[[orchestrator.env]]
id = "larger-number"

[trainer]
lr = 1e-5
```

Save it as `rl.toml` and run `rl train rl.toml`. A flag such as `--trainer.lr 3e-6` overrides any key.

An unknown key is an error, and so is a key that would have no effect. Paths are relative to the folder that the command
runs in. [Configuring](configuring.md) covers layers, overrides and secrets.
"""


def page() -> str:
    # A class that serves several tables is described at the outermost one.
    homes: dict[type[BaseModel], str] = {Config: ""}
    for key in sorted(all_keys(Config), key=lambda key: key.count(".")):
        if table := table_in(field_at(key.split(".")).annotation):
            homes.setdefault(table, key)
    return "\n".join([INTRODUCTION, "## Top level\n", *_tables(Config, "", homes)])


def _tables(table: type[BaseModel], path: str, homes: dict[type[BaseModel], str]) -> Iterator[str]:
    if (home := homes[table]) != path:
        yield f"The keys are those of [{_title(home)}](#{home.replace('.', '')}).\n"
        return
    yield "| key | default | meaning |\n|---|---|---|"
    for name, field in fields_of(table).items():
        if not table_in(field.annotation):
            yield f"| `{name}` | {_default(field)} | {_cell(field)} |"
    yield ""
    for name, field in sorted(fields_of(table).items(), key=lambda item: item[0] == "eval"):  # it refers to the others
        if inner := table_in(field.annotation):
            key = f"{path}.{name}".lstrip(".")
            yield f"## {_title(key)}\n"
            if field.description:
                yield f"{meaning(field)}\n"
            yield from _tables(inner, key, homes)


def _title(key: str) -> str:
    return f"`{header(key)}`"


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
