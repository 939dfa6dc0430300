"""From an environment's id to the environment."""

import difflib
import importlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from contracts.errors import ConfigError, RunError
from contracts.extras import install_command
from contracts.secrets import redact, resolve
from contracts.user_code import search_working_folder
from orchestrator.envs.interface import Environment

ENTRY_POINT_GROUP = "inflight_rl.envs"

# Not entry points, because those can't be seen from an environment's own virtual environment.
_FRAMEWORKS = {
    "nemo-gym": "orchestrator.envs.nemo_gym.adapter:load_environment",
    "openenv": "orchestrator.envs.openenv.adapter:load_environment",
    "python": "orchestrator.envs.handed_over:load_environment",
    "verifiers-server": "orchestrator.envs.verifiers.server:load_environment",
    "verifiers-v1": "orchestrator.envs.verifiers.v1:load_environment",
}

# How the name of a base class of what `load_environment` returns begins, and the adapter that is called with it.
_ADAPTERS = {
    "verifiers.v1.env.": "orchestrator.envs.verifiers.v1:V1Environment",
    "verifiers.": "orchestrator.envs.verifiers.adapter:VerifiersEnvironment",
}

_EXTRAS = {"reasoning_gym": "reasoning-gym", "openenv": "openenv"}  # by the module that each brings
_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")


def installed() -> dict[str, EntryPoint]:
    ours = [EntryPoint(name, loader, ENTRY_POINT_GROUP) for name, loader in _FRAMEWORKS.items()]
    return {entry.name: entry for entry in [*ours, *entry_points(group=ENTRY_POINT_GROUP)]}


def locate(env_id: str) -> EntryPoint:
    """Where an environment's loader is. Runs none of its code."""
    known = installed()
    if env_id in known:
        return known[env_id]
    if env_id.lower().endswith(_DATA_SUFFIXES):
        raise ConfigError(
            f'an id names code, and {env_id} is data. Write id = "qa" and args = {{ path = "{env_id}" }}.'
        )
    search_working_folder()
    if env_id.endswith(".py") and Path(env_id).is_file():
        sys.path.append(str(Path(env_id).absolute().parent))
    module = env_id.rpartition("/")[2].removesuffix(".py").replace("-", "_")  # the hub names them owner/my-env
    if all(part.isidentifier() for part in module.split(".")) and find_spec(module.partition(".")[0]):
        return EntryPoint(env_id, f"{module}:load_environment", ENTRY_POINT_GROUP)
    close = difflib.get_close_matches(env_id, known, n=1)
    raise ConfigError(
        f'there is no environment "{env_id}". {f"Did you mean {close[0]}? " if close else ""}'
        f"Installed: {', '.join(sorted(known))}. For your own, install its package, "
        f"or put {module}.py with a load_environment function in this folder."
    )


def load(env_id: str, args: Mapping[str, Any], evaluated: bool = False) -> Environment:
    """A loader with a keyword-only parameter `evaluated` is told whether its held-out examples will be used."""
    entry = locate(env_id)
    loader = getattr(importlib.import_module(entry.module), entry.attr or "load_environment", None)
    if not callable(loader):
        raise ConfigError(f"the module {entry.module} has no load_environment function. Add one, or correct the id.")
    return _adapt(loader(**_arguments(loader, resolve(dict(args)), evaluated)))


def explain(error: BaseException) -> str:
    """Why loading failed, and where in the environment's own code."""
    if isinstance(error, RunError):
        return redact(str(error))
    last = error if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__}: {error} (raised at {last.filename}:{last.lineno})"
    if isinstance(error, ModuleNotFoundError) and (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
        cause += f". Run: {install_command(extra)}"
    elif isinstance(error, ModuleNotFoundError):
        cause += ". Install its package beside rl, or list it in the environment's venv.install."
    verifiers = sys.modules.get("verifiers")
    if verifiers and "'verifiers" in str(error) and not hasattr(verifiers, "Rubric"):
        cause += '. verifiers 0.4 dropped the earlier API: add "verifiers>=0.3.1,<0.4" to venv.install.'
    return redact(cause)


def _arguments(loader: Callable[..., object], args: Mapping[str, Any], evaluated: bool) -> dict[str, Any]:
    signature = inspect.signature(loader)
    parameters = signature.parameters.values()
    ours = {each.name: evaluated for each in parameters if each.name == "evaluated" and each.kind is each.KEYWORD_ONLY}
    if ours.keys() & args.keys():
        raise ConfigError("args: evaluated follows from [orchestrator.eval]. Remove it.")
    try:
        signature.bind(**args, **ours)
    except TypeError as error:
        takes = ", ".join(name for name in signature.parameters if name not in ours) or "none"
        raise ConfigError(f"args: load_environment {error}. Its arguments are: {takes}.") from None
    return {**args, **ours}


def _adapt(loaded: object) -> Environment:
    if isinstance(loaded, Environment):
        return loaded
    bases = [f"{kind.__module__}.{kind.__qualname__}" for kind in type(loaded).__mro__]
    for prefix, adapter in _ADAPTERS.items():
        if any(base.startswith(prefix) for base in bases):
            adapted: Environment = pkgutil.resolve_name(adapter)(loaded)
            return adapted
    raise ConfigError(
        f"load_environment returned a {type(loaded).__name__}. "
        "It must return an inflight_rl.env.Env, or a verifiers environment."
    )
