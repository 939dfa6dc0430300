"""Asynchronous reinforcement learning for language models. `__all__`, here and in `env`, is the whole Python API."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inflight_common.errors import ConfigError, RunError
    from inflight_rl.api.calls import evaluate, evaluate_async, sft, sft_async, train, train_async
    from inflight_rl.api.run import Run
    from inflight_rl.env import Env
    from inflight_rl.evaluation.result import Evaluation

__all__ = [
    "ConfigError",
    "Env",
    "Evaluation",
    "Run",
    "RunError",
    "evaluate",
    "evaluate_async",
    "sft",
    "sft_async",
    "train",
    "train_async",
]

# Imported at first use, since `rl --help` and workers in other virtual environments come through here too.
_HOMES = ("inflight_common.errors", "inflight_rl.env", "inflight_rl.api.run", "inflight_rl.api.calls")


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'inflight_rl' has no attribute {name!r}")
    _refuse_hidden_packages()
    return next(getattr(module, name) for module in map(importlib.import_module, _HOMES) if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__


def _refuse_hidden_packages() -> None:
    """A script's own folder is searched first. The API needs these two here, and the others only in its children."""
    for package in ("contracts", "orchestrator"):
        spec = find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve().parents[1] != Path(__file__).resolve().parents[1]:
            raise ImportError(f"{spec.origin} hides inflight-rl's package {package}. Rename it.")
