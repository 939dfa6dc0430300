"""Finding users' modules and functions."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from inflight_common.errors import ConfigError


def search_working_folder() -> None:
    """Let imports find modules in the working folder: last, so that a user's `trainer.py` hides nothing installed."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def named_function(key: str, name: str) -> Callable[..., Any]:
    """The function that the config's `key` names as "module:function"."""
    search_working_folder()
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code
        raise ConfigError(
            f'{key}: can\'t load "{name}" ({type(error).__name__}: {error}). '
            'Write it as "module:function". Its module must be installed, or in the working directory.'
        ) from None
    if not callable(function):
        raise ConfigError(f'{key}: "{name}" is not a function. Name one, as "module:function".')
    return function


def configured_function(key: str, name: str, ours: Sequence[str], args: Mapping[str, Any]) -> Callable[..., Any]:
    """With the keyword arguments in the config's `KEY_args`. `ours` names those that it will be called with."""
    function = named_function(key, name)
    try:
        inspect.signature(function).bind(*ours, **args)
    except TypeError as error:
        raise ConfigError(
            f'{key}: "{name}" does not take {", ".join(ours)} and the keys of {key}_args ({error}). '
            "Change its parameters, or those keys."
        ) from None
    return partial(function, **args)
