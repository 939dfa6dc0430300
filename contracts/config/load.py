"""From a TOML file and command-line overrides to a `Config`, or to an error that names the fix."""

import argparse
import codecs
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from contracts.config.explain import explain
from contracts.config.run import Config
from contracts.errors import ConfigError

OVERRIDES_HELP = "Any key can be overridden, as in --orchestrator.batch_size 64 or --orchestrator.env.0.weight 2."


def parse_config_arguments(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None = None
) -> tuple[Config, argparse.Namespace]:
    """Parse `CONFIG [--key value ...]`, beside the flags that `parser` already has."""
    parser.add_argument("config", metavar="CONFIG", type=Path, help="a TOML file")
    parser.epilog = OVERRIDES_HELP
    parser.allow_abbrev = False
    arguments, overrides = parser.parse_known_args(argv)
    if overrides and overrides[0].startswith("--") and not arguments.config.exists() and Path(overrides[-1]).is_file():
        raise ConfigError(f"the config file comes before the overrides: {parser.prog} {overrides[-1]} --key value")
    return load_config(arguments.config, overrides), arguments


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> Config:
    """Read a config. `overrides` are words of a command line, such as `["--trainer.lr", "1e-5"]`."""
    path = Path(path)
    text = read_text(path)
    values = parse_toml(text, path)
    given = _pair_up(overrides)
    for key, word in given.items():
        _assign(values, key, _parse_value(word))
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    # `--output_dir 2024` looks like a number, but is meant as text.
    for problem in problems:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] in ("string_type", "path_type") and key in given:
            _assign(values, key, given[key])
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise ConfigError(explain(error, Config, path, text, overridden=given.keys())) from None


def read_text(path: Path) -> str:
    """A text file as editors save it, on Windows too."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}. Check the path.") from None
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f'{path} is not valid TOML: {error}. Text needs plain quotes, as in name = "a".') from None


def _pair_up(words: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            raise ConfigError(f'"{word}" is not an override. {OVERRIDES_HELP}')
        key, has_value, value = word[2:].partition("=")
        if not has_value:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        pairs[key.replace("-", "_")] = value
    return pairs


def _parse_value(word: str) -> Any:
    if word.lower() in ("true", "false", "null"):
        return {"true": True, "false": False, "null": None}[word.lower()]
    try:
        return tomllib.loads(f"value = {word}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        try:
            return float(word) if word.startswith(".") else word  # TOML refuses .5
        except ValueError:
            return word


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    table: Any = values
    for name in parents:
        if isinstance(table, dict) and table.get(name) is None:
            table[name] = {}
        table = table[_subscript(table, name, key)]
    table[_subscript(table, last, key)] = value


def _subscript(table: Any, name: str, key: str) -> str | int:
    if isinstance(table, dict):
        return name
    if not isinstance(table, list):
        raise ConfigError(f'--{key}: what stands before "{name}" is a value, not a table. Check the key.')
    if not name.isdecimal() or int(name) >= len(table):
        raise ConfigError(f'--{key}: "{name}" must be a position, from 0, in a list of {len(table)}.')
    return int(name)
