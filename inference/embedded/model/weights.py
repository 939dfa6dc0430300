"""Loading a model, and replacing its weights in place."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig

from inflight_common.errors import ConfigError
from inflight_models.families import model_class, text_name, towers


def load_model(name: str, dtype: torch.dtype) -> Any:
    """On the CPU, with eager attention."""
    try:
        kind = model_class(AutoConfig.from_pretrained(name, trust_remote_code=False))
        model, report = kind.from_pretrained(name, dtype=dtype, attn_implementation="eager", output_loading_info=True)
    except Exception as error:  # transformers and the hub's client raise many unrelated types
        raise ConfigError(f"can't load a causal language model from {name}: {error}") from None
    if missing := report["missing_keys"]:  # transformers would fill them in at random
        raise ConfigError(f"{name} lacks {len(missing)} of the model's tensors, {min(missing)} among them.")
    return model.eval().requires_grad_(False)


@torch.no_grad()
def reload_weights(model: Any, name: str) -> None:
    """Copy a saved model's weights over ours. Nothing is overwritten until all are known to be there and to fit."""
    targets: dict[str, Tensor] = model.state_dict(keep_vars=True)
    with ExitStack() as files:
        sources = _map_tensors(Path(name), files)
        if _misfit(targets, sources):
            # Stored under other names or in other shapes, as experts are. transformers knows how to convert them.
            sources = (saved := load_model(name, model.dtype)).state_dict()
            if not towers(saved):  # as earlier releases published Qwen3.5
                beside = tuple(f"{tower}." for tower in towers(model))
                targets = {text_name(key): each for key, each in targets.items() if not key.startswith(beside)}
            if misfit := _misfit(targets, sources):
                raise ConfigError(f"{name} holds another model than the one served: {misfit} doesn't match.")
        for key in {id(targets[key]): key for key in sources}.values():  # tied tensors once
            targets[key].copy_(sources[key])


def _map_tensors(folder: Path, files: ExitStack) -> dict[str, Tensor]:
    """Views of the folder's files: nothing is read yet, but their headers and sizes are checked."""
    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"can't read {path}: {error}") from None
        tensors.update({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118 (it is no dict)
    return tensors


def _misfit(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> str | None:
    """A name at which the two don't match. Tied targets need one source, under any of their names."""
    source_of: dict[int, Tensor] = {}
    for key, source in sources.items():
        if key not in targets or source.shape != targets[key].shape:
            return key
        first = source_of.setdefault(id(targets[key]), source)
        if first is not source and not torch.equal(first, source):
            return key
    return next((key for key, target in targets.items() if id(target) not in source_of), None)
