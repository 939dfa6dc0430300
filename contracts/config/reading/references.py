"""Keeps secrets out of a config. One that it spells out moves to an environment variable, and `${NAME}` stays."""

import json
import os
import re
from itertools import count

from loguru import logger

from contracts.config.reading.command_line import COMMAND_LINE
from contracts.config.reading.layers import Merged
from contracts.config.schema import Key, dotted, value_at
from inflight_common import secrets
from inflight_common.errors import ConfigError
from inflight_common.text import map_strings

# An environment's `args` and `venv` are resolved by the process that uses them, so they may refer to secrets.
_RESOLVED_LATER = re.compile(r"orchestrator\.(eval\.)?env\.\d+\.(args|venv)\.")
_RESOLVED_NOW = re.compile(r"output_dir$|model\.|inference\.")
# These reach commands, job scripts and logs as they stand.
_REFUSED = re.compile(r"(inference|cluster|trackers)\.|.*\.teacher\.")
_ASSIGNMENT = re.compile(r"""(?<![\w-])(--[\w-]++ ++|[\w-]++=)["']?(?!\$)([^\s"',;]{7,})""")  # --a b, a=b


def conceal_secrets(merged: Merged) -> None:
    merged.values = map_strings(merged.values, lambda text, key: _without_secrets(text, key, merged))
    saved = json.dumps(merged.values, ensure_ascii=False)
    map_strings(merged.values, lambda text, key: _hide_variables(text, key, saved))


def _without_secrets(text: str, key: Key, merged: Merged) -> str:
    name, path = _name_of(key, merged), dotted(key)
    if _RESOLVED_LATER.match(path):
        return _move_out(text, name, key, merged)
    refused = False
    if _RESOLVED_NOW.match(path):
        variables, text = _variables_in(text), secrets.resolve(text, path)
        refused = any(secrets.is_credential(variable, os.environ[variable]) for variable in variables)
        refused |= bool(variables) and _spells_out_secret(name, text)
    if refused or (_REFUSED.match(path) and _spells_out_secret(name, text)):
        raise ConfigError(
            f"{merged.place(key)}: {path} holds a key or token, which would be saved and shown. Remove it, and "
            "export it in your shell: servers and Slurm jobs inherit that, and api_key_env takes a variable's name."
        )
    is_path = key[0] in ("output_dir", "model")
    return os.path.expanduser(text) if is_path else text  # noqa: PTH111, since Path's own raises for an unknown user


def _name_of(key: Key, merged: Merged) -> str:
    """The key that holds a value or, in a list of a command's words, the flag before it."""
    before = value_at(merged.values, key[:-1])[key[-1] - 1] if isinstance(key[-1], int) and key[-1] else None
    if isinstance(before, str) and before.startswith("--"):
        return before
    return next(part for part in reversed(key) if isinstance(part, str))


def _spells_out_secret(name: str, text: str) -> bool:
    if name == "api_key_env" and not text.isidentifier():
        return True
    named = [*_ASSIGNMENT.findall(text), *([(name, text)] if name.startswith("--") else [])]
    is_named = any(secrets.is_credential(flag.rstrip("= "), value) for flag, value in named)
    return is_named or any(secrets.url_credentials(text)) or _is_copied(text)


def _is_copied(text: str) -> bool:
    """From a variable that we read, as a script might do."""
    return len(text) >= 16 and text in map(os.environ.get, secrets.KEY_VARIABLES)


def _variables_in(text: str) -> list[str]:
    return [variable for escaped, variable in secrets.REFERENCE.findall(text) if not escaped]


def _hide_variables(text: str, key: Key, saved: str) -> str:
    if str(key[-1]).endswith("_key_env") and text.isidentifier():
        secrets.hide_variable(text)
    for variable in _variables_in(text) if _RESOLVED_LATER.match(dotted(key)) else []:
        value = os.environ.get(variable, "")
        if variable.startswith(secrets.MOVED_PREFIX):
            continue
        if value not in saved:  # one that `output_dir` spells out too, such as $SCRATCH, is no secret
            secrets.hide_variable(variable)
        if secrets.is_credential(str(key[-1]), value) and len(value) < secrets.SHORTEST_HIDDEN:
            logger.warning("{}: {} is too short to be hidden in logs and transcripts.", dotted(key), variable)
    return text


def _move_out(text: str, name: str, key: Key, merged: Merged) -> str:
    by_name = secrets.is_credential(name, text) and not secrets.REFERENCE.search(text)
    spans = [(0, len(text))] if by_name or _is_copied(text) else list(secrets.url_credentials(text))
    if spans and merged.place(key) == COMMAND_LINE:
        logger.warning("{} is a secret, and other users can see a command line. Give it as '${{NAME}}'.", dotted(key))
    elif by_name and not _is_copied(text):
        logger.warning(
            "{} is named like a secret, so saved configs and logs hide it. Transcripts don't, since it may be task "
            "data. If it is a secret, give it as '${{NAME}}'.",
            dotted(key),
        )
    for start, end in spans:
        text = f"{text[:start]}${{{_export(text[start:end], name)}}}{text[end:]}"
    return text


def _export(secret: str, name: str) -> str:
    """Put it in this process's environment, which its children inherit. Returns the variable's name."""
    stem = secrets.MOVED_PREFIX + re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(each for each in names if os.environ.setdefault(each, secret) == secret)
