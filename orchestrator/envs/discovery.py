"""From an environment's id to the environment."""

import difflib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from contracts.errors import ConfigError, RunError
from orchestrator.envs.interface import Environment

ENTRY_POINT_GROUP = "inflight_rl.envs"


def installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def locate(env_id: str) -> EntryPoint:
    """Where an environment's loader is. Runs none of its code."""
    known = installed()
    if env_id in known:
        return known[env_id]
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # last, so that a user's files hide no installed module
    module = env_id.rpartition("/")[2].removesuffix(".py").replace("-", "_")  # the hub names them owner/my-env
    if all(part.isidentifier() for part in module.split(".")) and find_spec(module.partition(".")[0]):
        return EntryPoint(env_id, f"{module}:load_environment", ENTRY_POINT_GROUP)
    close = difflib.get_close_matches(env_id, known, n=1)
    raise ConfigError(
        f'there is no environment "{env_id}". {f"Did you mean {close[0]}? " if close else ""}'
        f"Installed: {', '.join(sorted(known))}. For your own, install its package, "
        f"or put {module}.py with a load_environment function in this folder."
    )


def load(env_id: str, args: Mapping[str, Any]) -> Environment:
    entry = locate(env_id)
    loader = getattr(importlib.import_module(entry.module), entry.attr or "load_environment", None)
    if not callable(loader):
        raise ConfigError(f"the module {entry.module} has no load_environment function. Add one, or correct the id.")
    _check_arguments(loader, args)
    return _adapt(loader(**args))


def explain(error: Exception) -> str:
    """Why loading failed, and where in the environment's own code."""
    if isinstance(error, RunError):
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (raised at {last.filename}:{last.lineno})"


def _check_arguments(loader: Callable[..., object], args: Mapping[str, Any]) -> None:
    signature = inspect.signature(loader)
    try:
        signature.bind(**args)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise ConfigError(f"args: load_environment {error}. Its arguments are: {takes}.") from None


def _adapt(loaded: object) -> Environment:
    if isinstance(loaded, Environment):
        return loaded
    if any(kind.__module__.startswith("verifiers.") for kind in type(loaded).__mro__):
        from orchestrator.envs.verifiers.adapter import VerifiersEnvironment

        return VerifiersEnvironment(loaded)
    raise ConfigError(f"load_environment returned a {type(loaded).__name__}. It must return a verifiers environment.")
