"""From an environment's id to the environment."""

import importlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from inflight_common.errors import ConfigError, RunError
from inflight_common.extras import install_command
from inflight_common.secrets import redact, resolve
from orchestrator.protocol.env_ids import locate
from orchestrator.worker.envs.interface import Environment

# How the name of a base class of what `load_environment` returns begins, and the adapter that is called with it.
_ADAPTERS = {
    "verifiers.v1.env.": "orchestrator.worker.envs.verifiers.v1:V1Environment",
    "verifiers.": "orchestrator.worker.envs.verifiers.adapter:VerifiersEnvironment",
}

_EXTRAS = {extra.replace("-", "_"): extra for extra in ("reasoning-gym", "openenv", "gymnasium", "textarena")}


def load(env_id: str, args: Mapping[str, Any], evaluated: bool = False) -> Environment:
    """A loader with a keyword-only parameter `evaluated` is told whether its held-out examples will be used."""
    entry = locate(env_id)
    loader = getattr(importlib.import_module(entry.module), entry.attr or "load_environment", None)
    if not callable(loader):
        raise ConfigError(f"the module {entry.module} has no load_environment function. Add one, or correct the id.")
    arguments = _arguments(loader, resolve(dict(args)), evaluated)
    if entry.module.startswith("orchestrator."):  # the annotations of a user's loader need not be true
        _check_types(loader, arguments)
    return _adapt(loader(**arguments))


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
        signature.bind_partial(**args)  # first, so that a misspelt name is named, and not the one that it leaves out
        signature.bind(**args, **ours)
    except TypeError as error:
        takes = ", ".join(name for name in signature.parameters if name not in ours) or "none"
        raise ConfigError(f"args: load_environment {error}. Its arguments are: {takes}.") from None
    return {**args, **ours}


def _check_types(loader: Callable[..., object], args: Mapping[str, Any]) -> None:
    for name, parameter in inspect.signature(loader).parameters.items():
        try:
            if name in args:
                msgspec.convert(args[name], parameter.annotation)
        except msgspec.ValidationError as error:
            raise ConfigError(f"args.{name} = {args[name]!r} is not valid. {error}.") from None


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
