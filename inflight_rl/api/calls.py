"""`train`, `sft` and `evaluate`. The blocking ones use no event loop, so they also work inside one."""

import tempfile
import threading
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio

from contracts.config import Config, load_config
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_rl.api.arguments import DemonstrationRows, Envs, Layers, build_config, demonstrations_path
from inflight_rl.api.command import run_in_child
from inflight_rl.api.run import Run
from inflight_rl.evaluation.demonstrating import Demonstrating, demonstrating
from inflight_rl.evaluation.result import Evaluation

_EXIT_S = 10.0  # for the child itself, once its parts have had their time

T = TypeVar("T")


def train(config: Layers = (), envs: Envs = (), **keys: Any) -> Run:
    """Train to the end, as `rl train` does. Called again, it resumes.

    config: a file, a dict of the same shape, or a list of those, of which later ones win.
    envs: added to the config's. One environment, a list, or a dict by name.
    keys: top-level keys of the config, which win over it. `model` may be a name.
    """
    return _train(_train_in_child, config, envs, keys, threading.Event())


async def train_async(config: Layers = (), envs: Envs = (), **keys: Any) -> Run:
    """As `train`. Cancelling it checkpoints the run and ends its processes."""
    return await _on_thread(partial(_train, _train_in_child, config, envs, keys))


def sft(config: Layers = (), demonstrations: DemonstrationRows = None, **keys: Any) -> Run:
    """Train on demonstrations, as `rl sft` does. Called again, it resumes. `config` and `keys` are those of `train`.

    demonstrations: in place of `sft.path`, a file, a Hub data set's name, or the rows themselves.
    """
    return _sft(config, demonstrations, keys, threading.Event())


async def sft_async(config: Layers = (), demonstrations: DemonstrationRows = None, **keys: Any) -> Run:
    """As `sft`. Cancelling it checkpoints the run and ends its processes."""
    return await _on_thread(partial(_sft, config, demonstrations, keys))


def evaluate(
    config: Layers = (),
    envs: Envs = (),
    *,
    step: int | None = None,
    url: str | None = None,
    demonstrations: str | Path | None = None,
    min_reward: float | None = None,
    examples: int | None = None,
    **keys: Any,
) -> Evaluation:
    """Evaluate on the held-out examples, as `rl eval` does. `config`, `envs` and `keys` are those of `train`.

    It takes the run's newest weights, or the base model if there are none; or those of `step`; or the endpoint `url`.

    demonstrations: a .jsonl or .parquet file for the rollouts that reach `min_reward`. With it, the training examples
        are run instead: all of them, or the first `examples` of each environment.
    """
    return _evaluate(
        config, envs, keys, step, url, demonstrating(demonstrations, min_reward, examples), threading.Event()
    )


async def evaluate_async(
    config: Layers = (),
    envs: Envs = (),
    *,
    step: int | None = None,
    url: str | None = None,
    demonstrations: str | Path | None = None,
    min_reward: float | None = None,
    examples: int | None = None,
    **keys: Any,
) -> Evaluation:
    """As `evaluate`. Cancelling it ends its processes."""
    wanted = demonstrating(demonstrations, min_reward, examples)
    return await _on_thread(partial(_evaluate, config, envs, keys, step, url, wanted))


def _sft(layers: Layers, demonstrations: DemonstrationRows, keys: Mapping[str, Any], stop: threading.Event) -> Run:
    with tempfile.TemporaryDirectory(prefix="inflight-") as scratch:
        if demonstrations is not None:
            keys = {**keys, "sft.path": demonstrations_path(demonstrations, Path(scratch))}
        return _train(_sft_in_child, layers, (), keys, stop)


def _train(
    work: Callable[[Path], None], layers: Layers, envs: Envs, keys: Mapping[str, Any], stop: threading.Event
) -> Run:
    with tempfile.TemporaryDirectory(prefix="inflight-") as scratch:
        config = build_config(layers, envs, keys, Path(scratch), trains=True)
        if config.cluster.slurm:
            raise ConfigError("a Slurm job outlives this call. Submit it with `rl train`, or remove cluster.slurm.")
        _run(work, config, Path(scratch), stop)
    return Run(config.output_dir)


def _evaluate(
    layers: Layers,
    envs: Envs,
    keys: Mapping[str, Any],
    step: int | None,
    url: str | None,
    wanted: Demonstrating | None,
    stop: threading.Event,
) -> Evaluation:
    if step is not None and url:
        raise ConfigError("step names weights of the run, and url an endpoint. Give one of them.")
    keys = {**keys, "inference.urls": [url], "inference.joined_only": False} if url else keys
    with tempfile.TemporaryDirectory(prefix="inflight-") as scratch:
        config = build_config(layers, envs, keys, Path(scratch), trains=wanted is not None)
        transcripts = RunFolder(config.output_dir).evals / f"eval_{uuid.uuid4().hex[:8]}.jsonl"
        return _run(partial(_evaluate_in_child, step, transcripts, wanted), config, Path(scratch), stop)


def _run(work: Callable[[Path], T], config: Config, scratch: Path, stop: threading.Event) -> T:
    """The child loads the config itself, which is how a process learns what is secret."""
    path = scratch / "config.json"
    path.write_text(config.as_json())
    return run_in_child(partial(work, path), scratch, stop, config.cluster.stop_timeout_s + _EXIT_S)


def _train_in_child(config: Path) -> None:
    from inflight_rl import training  # not in the caller, whose own `inference.py` may hide ours

    training.train(load_config(config))


def _sft_in_child(config: Path) -> None:
    from inflight_rl import training

    training.warm_up(load_config(config))


def _evaluate_in_child(step: int | None, transcripts: Path, wanted: Demonstrating | None, config: Path) -> Evaluation:
    from inflight_rl.evaluation import evaluation

    return evaluation.evaluate(load_config(config), step, transcripts, demonstrating=wanted)


async def _on_thread(call: Callable[[threading.Event], T]) -> T:
    stop, working = threading.Event(), threading.Lock()

    def work() -> T:
        with working:
            return call(stop)

    try:
        # A limiter of its own, as this lasts for hours, and the default one is shared with the caller's code.
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    finally:
        stop.set()
        with anyio.CancelScope(shield=True):
            while working.locked():  # `run_in_child` bounds this
                await anyio.sleep(0.05)
