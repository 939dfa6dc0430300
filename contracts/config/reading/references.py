"""Keeps secrets out of a config. One that it spells out moves to an environment variable, and `${NAME}` stays."""

import os
import re
from itertools import count
from typing import Any

from loguru import logger

from contracts.config.reading.layers import Merged
from contracts.config.reading.words import COMMAND_LINE
from contracts.config.schema import Key, dotted
from inflight_common.errors import ConfigError
from inflight_common.secrets import MOVED_PREFIX, REFERENCE, find_secrets, is_secret, may_be_task_data, redact, resolve

# An environment's `args` and `venv` are resolved by the process that uses them, so they may refer to secrets.
_RESOLVED_LATER = re.compile(r"orchestrator\.(eval\.)?env\.\d+\.(args|venv)\.")
_RESOLVED_NOW = re.compile(r"output_dir$|model\.|inference\.")
# These reach commands, job scripts and logs as they stand.
_REFUSED = re.compile(r"(inference|cluster|trackers)\.|.*\.teacher\.")


def conceal_secrets(merged: Merged) -> None:
    merged.values = _walk(merged.values, (), "", merged)


def _walk(value: Any, key: Key, name: str, merged: Merged) -> Any:
    """`name` is the key that holds the value or, in a list of a command's words, the flag before it."""
    if isinstance(value, dict):
        return {inner: _walk(item, (*key, inner), inner, merged) for inner, item in value.items()}
    if isinstance(value, list):
        names = [before if isinstance(before, str) and before.startswith("--") else name for before in [None, *value]]
        return [_walk(item, (*key, position), names[position], merged) for position, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if _RESOLVED_LATER.match(dotted(key)):
        return _conceal(value, key, name, merged)
    text = resolve(value, dotted(key)) if _RESOLVED_NOW.match(dotted(key)) else value
    if (text != value and redact(text) != text) or (_REFUSED.match(dotted(key)) and _spells_out_secret(name, text)):
        raise ConfigError(
            f"{merged.place(key)}: {dotted(key)} holds a key or token, which would be saved and shown. Remove it, and "
            "export it in your shell: servers and Slurm jobs inherit that, and api_key_env takes a variable's name."
        )
    is_path = key[0] in ("output_dir", "model")
    return os.path.expanduser(text) if is_path else text  # noqa: PTH111, since Path's own raises for an unknown user


def _spells_out_secret(name: str, text: str) -> bool:
    if name == "api_key_env" and not text.isidentifier():
        return True
    return (name.startswith("--") and is_secret(name, text)) or bool(find_secrets(text))


def _conceal(text: str, key: Key, name: str, merged: Merged) -> str:
    is_copied = len(text) >= 16 and REFERENCE.fullmatch(redact(text))  # from a secret variable, by a script
    whole = (is_secret(name, text) or is_copied) and not REFERENCE.search(text)
    spans = [(0, len(text))] if whole else find_secrets(text)
    if spans and merged.place(key) == COMMAND_LINE:
        logger.warning("{} is a secret, and other users can see a command line. Give it as '${{NAME}}'.", dotted(key))
    elif spans and not is_copied and "://" not in text and may_be_task_data(_variable(name)):
        logger.warning(
            "{} looks like a secret, so saved configs and logs hide it. Transcripts don't, since it may be task data. "
            "If it is a secret, give it as '${{NAME}}'.",
            dotted(key),
        )
    for start, end in reversed(spans):
        text = f"{text[:start]}${{{_export(text[start:end], name)}}}{text[end:]}"
    return text


def _variable(name: str) -> str:
    return MOVED_PREFIX + re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")


def _export(secret: str, name: str) -> str:
    """Put it in this process's environment, which its children inherit. Returns the variable's name."""
    stem = _variable(name)
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(each for each in names if os.environ.setdefault(each, secret) == secret)
