"""How much disk a run will need, told at its start from the model's tensor shapes and from `[keep]`."""

import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from contracts.config import Config
from contracts.config.keep import Kept
from contracts.store.folder import RunFolder
from contracts.store.saving import saved_bytes
from inflight_common.errors import DiskFullError
from inflight_common.host.gpus import visible_gpus

Shapes = Mapping[str, Sequence[int]]

_CHECKPOINT_BYTES = 12  # a parameter: its float32 master, and AdamW's two moments
_TOKEN_BYTES = 12  # a sampled token: its id, its log-probability, and about four bytes of transcript
_HUB_TIMEOUT_S = 10


@dataclass(frozen=True)
class DiskEstimate:
    """In bytes. Each count includes the one that is being written, since the old goes only after that."""

    weights_each: int
    weights: float  # how many at most; infinite in a run that has no end and keeps all
    checkpoint_each: int
    checkpoints: float
    batch_each: int  # if every rollout filled its context
    batches: float
    least: int  # with less, the run is sure to fail early

    @property
    def saved(self) -> float:
        return self.weights * self.weights_each + self.checkpoints * self.checkpoint_each


def estimate(config: Config, shapes: Shapes) -> DiskEstimate:
    keep, orchestrator, interval = config.keep, config.orchestrator, config.checkpoint.interval
    steps = config.max_steps or math.inf
    saves = math.ceil(steps / interval) if config.max_steps else math.inf
    lora = config.trainer.lora
    parameters = lora.parameters(shapes) if lora else sum(map(math.prod, shapes.values()))
    weights_each, checkpoint_each = parameters * _weight_bytes(config), parameters * _CHECKPOINT_BYTES
    evaluated = 2 * bool(orchestrator.eval and orchestrator.eval.hold_version)  # this evaluation's, and the next's
    # Patches keep the whole copy that they rest on, and never add up to more than another.
    chains = 2 * config.publishes_patches * (1 + keep.best_weights + bool(orchestrator.listen))
    milestones = steps / keep.checkpoint_every if keep.checkpoint_every else 0
    replayed = _count(keep.checkpoints) * interval + orchestrator.max_staleness + 1
    tokens = orchestrator.batch_tokens or orchestrator.batch_size * config.model.max_seq_len
    return DiskEstimate(
        weights_each=weights_each,
        weights=min(steps, _count(keep.weights) + 1 + keep.best_weights + evaluated + chains),
        checkpoint_each=checkpoint_each,
        checkpoints=min(saves, _count(keep.checkpoints) + 1 + milestones),
        batch_each=tokens * _TOKEN_BYTES,
        batches=min(steps, max(_count(keep.batches), replayed)),
        least=_sure(keep.weights, steps) * weights_each + _sure(keep.checkpoints, saves) * checkpoint_each,
    )


def check_disk_space(config: Config, folder: RunFolder) -> None:
    """Logs the need, warns if the disk may fill, and refuses a disk that is sure to. Blocking."""
    if not (shapes := tensor_shapes(config.model.name)):
        logger.debug("the need of disk is not estimated: {} has no safetensors to be read", config.model.name)
        return
    need, free = estimate(config, shapes), shutil.disk_usage(folder.path).free
    available = free + saved_bytes(folder.path, "*")  # new ones take the place of these
    parts = (
        f"{_many(need.weights, 'weight folder')} of {_shown(need.weights_each)}, "
        f"{_many(need.checkpoints, 'checkpoint')} of {_shown(need.checkpoint_each)} "
        f"and {_many(need.batches, 'batch')} of at most {_shown(need.batch_each)}"
    )
    fix = "Free some room, lower the numbers in [keep], or set another output_dir."
    if need.least > available:
        raise DiskFullError(f"the disk of {folder.path} is too small: {_shown(free)} are free, for {parts}. {fix}")
    batches = need.batches * need.batch_each if math.isfinite(need.batches) else 0  # the line says "ever more"
    if need.saved + batches > available:
        logger.warning("the disk may fill: {} are free, for {}. {}", _shown(free), parts, fix)
    else:
        logger.info("disk: {} are free, for {}", _shown(free), parts)


def tensor_shapes(model: str) -> Shapes:
    """From the heads of a model's safetensors files, here or on the hub. Empty if there are none to be had."""
    import huggingface_hub as hub

    # An estimate is worth no failure, and the hub's client raises many unrelated types.
    with suppress(Exception):
        cached = None if Path(model).is_dir() else hub.try_to_load_from_cache(model, "config.json")
        return _shapes(hub.get_local_safetensors_metadata(Path(cached).parent if isinstance(cached, str) else model))
    if not Path(model).is_dir():  # not downloaded, or only in part
        with suppress(Exception):
            return _shapes(hub.get_safetensors_metadata(model, timeout=_HUB_TIMEOUT_S))
    return {}


def _shapes(metadata: Any) -> Shapes:
    return {name: tensor.shape for file in metadata.files_metadata.values() for name, tensor in file.tensors.items()}


def _weight_bytes(config: Config) -> int:
    dtype = config.inference.dtype
    on_cpus = dtype == "auto" and not (config.inference.urls or config.cluster.slurm or visible_gpus())
    return 4 if dtype == "float32" or on_cpus else 2


def _count(kept: Kept) -> float:
    return math.inf if kept == "all" else kept


def _sure(kept: Kept, written: float) -> int:
    """A run that keeps all can go on for a while, and resume with a lower number."""
    return int(min(written, 2 if kept == "all" else kept + 1))


def _many(count: float, what: str) -> str:
    plural = "" if count < 2 else "es" if what == "batch" else "s"
    return f"{math.floor(count) if math.isfinite(count) else 'ever more'} {what}{plural}"


def _shown(size: float) -> str:
    power = min(4, max(1, int(math.log(max(size, 1), 1024))))
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB"
