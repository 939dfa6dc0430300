"""Turns pydantic's findings into messages with the place, the cause and the fix."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from contracts.config import migration
from contracts.config.run import Config
from contracts.config.schema import Key, all_keys, dotted, field_at, fields_of, header, holds, meaning, table_in
from inflight_common.errors import ConfigError

_MOST_SHOWN = 30
_EXAMPLES = {
    "output_dir": 'output_dir = "runs/first", above the first table',
    "model": '[model] with name = "HuggingFaceTB/SmolLM2-135M-Instruct"',
    "id": 'id = "qa". `rl envs` lists the ids',
}
Table = TypeVar("Table", bound=BaseModel)


def validate(schema: type[Table], values: Any, place: Callable[[Key], str]) -> Table:
    """`place` says where a key was given."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key is missing too, which needs no saying.
    with_unknown = {problem["loc"][:-1] for problem in problems if problem["type"] == "extra_forbidden"}
    causes: dict[tuple[Key, str], list[str]] = {}
    for problem in problems[:_MOST_SHOWN]:
        if problem["type"] != "missing" or problem["loc"][:-1] not in with_unknown:
            for key, subject, cause in _findings(problem, schema, values):
                causes.setdefault((key, subject), []).append(cause)
    lines = [
        " ".join(filter(None, [f"{place(key)}:", subject[:200], " Or it ".join(found)]))
        for (key, subject), found in list(causes.items())[:_MOST_SHOWN]
    ]
    lines.sort(key=lambda line: [part.zfill(9) for part in line.split(":")[:2]])  # by file and line
    if max(len(problems), len(causes)) > _MOST_SHOWN:
        lines.append("There are more.")
    raise ConfigError("\n".join(lines))


def _findings(problem: ErrorDetails, schema: type[BaseModel], values: Any) -> Iterator[tuple[Key, str, str]]:
    """The key whose place is shown, and the subject and the rest of a sentence."""
    key = _key_path(schema, problem["loc"])
    if problem["type"] == "extra_forbidden":
        renamed = {leaf: _migration_advice(leaf) for leaf in _leaves(key, problem["input"]) if schema is Config}
        for leaf, advice in (renamed if any(renamed.values()) else {key: _suggestion(schema, key)}).items():
            yield leaf, dotted(leaf), f"is not a known key. {advice or 'Nothing here matches it, so remove it.'}"
    elif problem["type"] == "value_error":  # of a rule between keys: the first that it names is shown
        message = str(problem["ctx"]["error"])
        named = ((*key, *word.split(".")) for word in re.findall(r"\w+(?:\.\w+)*", message))
        yield next((each for each in named if holds(values, each)), key), f"{dotted(key)}:" if key else "", message
    else:
        yield key, dotted(key), _wrong_value(problem, key, schema)


def _wrong_value(problem: ErrorDetails, key: Key, schema: type[BaseModel]) -> str:
    kind, given, field = problem["type"], problem["input"], field_at(key, schema)
    if kind == "missing":
        return f"is missing. Add {_EXAMPLES.get(str(key[-1]), 'it')}."
    if kind == "model_type" and field and (table := table_in(field.annotation)):
        return f"is a table, with keys of its own. Did you mean {dotted((*key, next(iter(fields_of(table)))))}?"
    if kind == "list_type" and field and table_in(field.annotation):
        return f"should be a list of tables. Write [[{dotted(key)}]], with two brackets, above each."
    if kind == "string_pattern_mismatch" and field:
        return f"can't be {_short(given)}. {meaning(field)}"
    fix = ""
    if kind == "list_type":
        fix = " Put it in [brackets]."
    elif kind == "bool_type":
        fix = " Write true or false, without quotes."
    elif kind in ("int_type", "float_type") and isinstance(given, str) and re.fullmatch(r"[-+.\de]+", given):
        fix = " Remove the quotes."
    elif kind in ("string_type", "path_type") and isinstance(given, int | float):
        fix = " Put it in quotes."
    wanted = "should be a path" if kind == "path_type" else re.sub(r"^(Input|String|List) ", "", problem["msg"])
    return f"{wanted}, not {_short(given)}.{fix}"


def _short(value: object) -> str:
    """A long text is not shown, since the start of a secret could no longer be told for one."""
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return repr(value) if len(repr(value)) <= 80 else "a long text"


def _key_path(schema: type[BaseModel], location: Sequence[str | int]) -> Key:
    """`location` without the names that pydantic gives to the members of a union."""
    for length, part in enumerate(location):
        field = field_at(location[:length], schema)
        if field and isinstance(part, str) and not table_in(field.annotation):
            return tuple(location[:length])
    return tuple(location)


def _leaves(key: Key, value: Any) -> Iterator[Key]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves((*key, name), inner)
    else:
        yield key


def _migration_advice(key: Key) -> str | None:
    theirs = dotted([part for part in key if isinstance(part, str)])
    if needless := migration.NEEDLESS.get(str(key[-1])) or migration.NEEDLESS.get(str(key[0])):
        return needless
    if not (ours := migration.our_key(theirs)):
        return None
    known = ours.split(".")
    while known and not field_at(known):
        known.pop()
    return f"Here it is {ours}." if dotted(known) == ours else f"Its table is {header(dotted(known))}, which lacks it."


def _suggestion(schema: type[BaseModel], key: Key) -> str:
    *parents, typed = (part for part in key if isinstance(part, str))
    typed, here = typed.lower().replace("-", "_"), dotted(parents)
    keys = [(each.rpartition(".")[0], each.rpartition(".")[2]) for each in all_keys(schema)]
    siblings = [name for table, name in keys if table == here]

    def close(names: list[str], cutoff: float) -> str | None:
        return next(iter(difflib.get_close_matches(typed[:100], names, n=1, cutoff=cutoff)), None)

    names = [name for _, name in keys]
    meant = close(siblings, 0.85) or close(names, 1) or close(siblings, 0.75) or close(names, 0.85)
    if here.endswith(".env") and meant not in (*siblings, typed):
        return f"An environment's own settings go in its args, as in args = {{ {typed:.80} = ... }}."
    if (meant := meant or close(siblings, 0.6)) is None:
        return f"The keys here are: {', '.join(siblings)}."
    if meant in siblings:
        return f"Did you mean {meant}?"
    # Many keys of [sft] only override those of another table.
    table = min((table for table, name in keys if name == meant), key=lambda table: (table == "sft", len(table)))
    whole = f"{table}.{meant}".lstrip(".")
    field = field_at(whole.split("."), schema)
    if field and table_in(field.annotation):
        return f"Did you mean {header(whole, schema)}?"
    where = f"in {header(table, schema)}" if table else "at the top, before any table"
    return f"Did you mean {whole}? It belongs {where}."
