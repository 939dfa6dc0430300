"""`rl init [QUESTIONS]`: a commented config to start from."""

import argparse
import re
import shlex
import textwrap
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from contracts.config.schema import Key, dotted, field_at, meaning
from inflight_common.errors import ConfigError
from inflight_rl.commands.schema import schema_text
from inflight_rl.scaffold.questions import Fit, fit_questions

_QUICKSTART = (
    Path(__file__).parents[1] / "scaffold" / "template" / "quickstart.toml"
)  # in a checkout, a link to configs/
_SCHEMA_FILE = "rl.schema.json"
_HEADING = f"""\
#:schema ./{_SCHEMA_FILE}
# With that line, an editor completes and explains every key. A command line overrides any, as in --max_steps 100.
"""


def main(argv: list[str]) -> int:
    about = "Write a commented config that trains a small model on a laptop, and its JSON Schema for editors."
    parser = argparse.ArgumentParser(prog="rl init", description=about)
    kinds = "a CSV, TSV, JSON, JSONL or Parquet file of questions and answers; without one, the quickstart's two tasks"
    parser.add_argument("questions", metavar="QUESTIONS", nargs="?", type=Path, help=kinds)
    parser.add_argument("--question-column", metavar="NAME", help="by default, it is told from the header")
    parser.add_argument("--answer-column", metavar="NAME", help="likewise")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, default=Path("rl.toml"), help="default: rl.toml")
    flags = parser.parse_args(argv)
    values, notes = tomllib.loads(_QUICKSTART.read_text(encoding="utf-8")), {}
    if flags.questions and flags.questions.suffix == ".toml":
        raise ConfigError(f"QUESTIONS is a file to train on. To name the config, run: rl init -o {flags.questions}")
    if flags.questions:
        fit = fit_questions(flags.questions, flags.question_column, flags.answer_column)
        _train_on(fit, flags.questions, values)
        notes = fit.notes
        print(fit.summary)
    elif flags.question_column or flags.answer_column:
        raise ConfigError("a column belongs to a file. Name it, as in: rl init questions.csv")
    _write(flags.output, "\n".join([_HEADING, *_commented(values, (), notes)]) + "\n")
    print(f"Wrote {flags.output}. Train, then see how it went:\n")
    for words in (["rl", "train", str(flags.output)], ["rl", "report", values["output_dir"]]):
        print(f"  {shlex.join(words)}")
    return 0


def _train_on(fit: Fit, path: Path, values: dict[str, Any]) -> None:
    """The quickstart's settings, with the file in place of its tasks."""
    name = re.sub(r"[^\w-]+", "-", path.name.partition(".")[0]).strip("-") or "questions"
    values["output_dir"] = f"runs/{name}"
    values["model"]["max_seq_len"] = fit.max_seq_len
    values["orchestrator"].setdefault("sampling", {})["max_tokens"] = fit.max_tokens
    values["orchestrator"]["env"] = [{"id": "qa", "name": name, "args": fit.args}]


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
