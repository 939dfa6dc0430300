"""A commented config to start from, and the schema that editors check it with."""

import json
import re
import textwrap
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from contracts.config.schema import Key, dotted, field_at, json_schema, meaning
from inflight_common.errors import ConfigError
from inflight_rl.scaffold.questions import DataSettings

_QUICKSTART = Path(__file__).parent / "template" / "quickstart.toml"  # in a checkout, a link to configs/
_SCHEMA_FILE = "rl.schema.json"
_HEADING = f"""\
#:schema ./{_SCHEMA_FILE}
# With that line, an editor completes and explains every key. A command line overrides any, as in --max_steps 100.
"""


def write_config(path: Path, data: DataSettings | None) -> str:
    """The quickstart's settings, with a file of questions in place of its tasks. Returns the config's output_dir."""
    values = tomllib.loads(_QUICKSTART.read_text(encoding="utf-8"))
    if data:
        name = re.sub(r"[^\w-]+", "-", Path(data.args["path"]).name.partition(".")[0]).strip("-") or "questions"
        values["output_dir"] = f"runs/{name}"
        values["model"]["max_seq_len"] = data.max_seq_len
        values["orchestrator"].setdefault("sampling", {})["max_tokens"] = data.max_tokens
        values["orchestrator"]["env"] = [{"id": data.env_id, "name": name, "args": data.args}]
    _write(path, "\n".join([_HEADING, *_commented(values, (), data.notes if data else {})]) + "\n")
    return str(values["output_dir"])


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def _write(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        with suppress(FileExistsError), path.with_name(_SCHEMA_FILE).open("x", encoding="utf-8") as file:
            file.write(schema_text())
    except FileExistsError:
        raise ConfigError(f"{path} exists, and stays as it is. Remove it, or name another with -o FILE.") from None
    except OSError as error:
        raise ConfigError(f"can't write {path}: {error.strerror}. Name another place with -o FILE.") from None


def _commented(table: Mapping[str, Any], path: Key, notes: Mapping[str, str]) -> Iterator[str]:
    """Lines of TOML, with each key's entry in the manual above it. `notes` explain the keys of `args`."""
    inner = []
    for name, value in table.items():
        if isinstance(value, dict):
            inner.append((name, f"[{dotted((*path, name))}]", value))
        elif value and isinstance(value, list) and isinstance(value[0], dict):
            inner += [(name, f"[[{dotted((*path, name))}]]", item) for item in value]
        else:
            field = field_at((*path, name))
            about = meaning(field) if field else notes.get(name, "")
            yield from textwrap.wrap(about, 118, initial_indent="# ", subsequent_indent="# ")
            yield tomli_w.dumps({name: value}).rstrip()
    for name, header, value in inner:
        yield from ("", header)
        yield from _commented(value, (*path, name), notes)
