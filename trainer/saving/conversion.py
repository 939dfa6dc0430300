"""Published weights in the form that an export asks for, and how much of what was learned survives a narrower dtype."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from contracts.config import Config
from contracts.config.vllm_args import apply_overrides
from contracts.store import checksums
from contracts.store.weights import MANIFEST, PATCH_SUFFIX
from inflight_common.errors import ConfigError
from inflight_models.families import model_class, text_name
from trainer.saving.processor import copy_processor

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_ENOUGH = 0.95  # of what was learned
_ADAPTER_FILE = "adapter_model.safetensors"


def copy(source: Path, out: Path) -> None:
    ours = shutil.ignore_patterns(MANIFEST, checksums.NAME, f"*{PATCH_SUFFIX}")
    shutil.copytree(source, out, ignore=ours, dirs_exist_ok=True)


def merge(source: Path, out: Path, config: Config, dtype: str | None, published: str) -> str:
    """Returns the dtype that it chose."""
    from peft import PeftConfig, PeftModel  # it takes a while to import
    from peft.tuners.lora import LoraLayer

    name = PeftConfig.from_pretrained(source).base_model_name_or_path
    settings = AutoConfig.from_pretrained(name)
    apply_overrides(settings, config.inference.vllm.hf_overrides)
    # Earlier releases adapted Qwen3.5's text model alone, and peft would skip the names that it does not find.
    is_text = all(text_name(key) == key for key in load_file(source / _ADAPTER_FILE))
    kind = AutoModelForCausalLM if is_text and type(settings) in MODEL_FOR_CAUSAL_LM_MAPPING else model_class(settings)
    # In float32, so that the sum is rounded only once.
    base = kind.from_pretrained(name, config=settings, dtype="float32")
    model = PeftModel.from_pretrained(base, source)
    layers = (layer for layer in model.modules() if isinstance(layer, LoraLayer))
    kept = shares_kept((layer.get_base_layer().weight, layer.get_delta_weight("default")) for layer in layers)
    dtype = dtype or (published if kept[published] >= _ENOUGH else "float32")
    _save(model.merge_and_unload(), source, out, dtype)
    _report(kept, dtype, "--dtype float32, or --adapter")
    return dtype


def convert(source: Path, out: Path, config: Config, dtype: str, published: str) -> None:
    if dtype == "float32":
        logger.warning("the run published {}, and float32 brings back nothing that was rounded off then.", published)
    kept: dict[str, float] | None
    if (source / _ADAPTER_FILE).exists():
        tensors = load_file(source / _ADAPTER_FILE)
        copy(source, out)
        converted = {name: each.to(_DTYPES[dtype]) for name, each in tensors.items()}
        (out / _ADAPTER_FILE).write_bytes(save(converted, {"format": "pt"}))
        kept = shares_kept((each * 0, each) for name, each in tensors.items() if ".lora_B." in name)  # B starts at 0
    else:
        model = model_class(AutoConfig.from_pretrained(source)).from_pretrained(source, dtype="auto")
        kept = _kept_of_whole_model(model, config)
        _save(model, source, out, dtype)
    if kept:
        _report(kept, dtype, f"--dtype {published}")


def _kept_of_whole_model(model: Any, config: Config) -> dict[str, float] | None:
    try:
        base = type(model).from_pretrained(config.model.name, dtype="auto")
    except OSError:
        logger.warning("the base model {} does not load, so what the conversion loses is unknown.", config.model.name)
        return None
    pairs = zip(base.parameters(), model.parameters(), strict=True)
    return shares_kept((old.to(new.dtype), new.float() - old.to(new.dtype).float()) for old, new in pairs)


def _report(kept: dict[str, float], dtype: str, fix: str) -> None:
    if kept[dtype] < _ENOUGH:
        logger.warning("{} keeps only {:.1%} of what was learned. To keep it, use {}.", dtype, kept[dtype], fix)
        return
    logger.info("{} keeps {:.1%} of what was learned.", dtype, min(kept[dtype], 1))
    if dtype == "float32" and kept["bfloat16"] < _ENOUGH:
        logger.warning(
            "bfloat16 would keep only {:.1%}. Load this model in float32: vLLM rounds it unless given --dtype float32.",
            kept["bfloat16"],
        )


def _save(model: Any, source: Path, out: Path, dtype: str) -> None:
    for name, weight in model.named_parameters():  # a buffer keeps its own dtype, as in published weights
        weight.data = weight.data.to(_DTYPES[dtype])
        if weight.isinf().any():
            raise ConfigError(f"{name} has a value that {dtype} can't hold. Choose another --dtype.")
    model.generation_config = GenerationConfig()  # `save_pretrained` refuses many models' own, which is written later
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)
    copy_processor(source, out)


def shares_kept(weights: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """For each dtype, how far the rounded weights moved in the direction of the change, as a share of its length.

    `weights` are the base model's tensors, each with its change. A change below half a weight's spacing is rounded
    away. With no change, nothing is lost.
    """
    whole, kept = 0.0, dict.fromkeys(_DTYPES, 0.0)
    for base, change in weights:
        base, change = base.detach().float(), change.detach().float()
        whole += float(change.square().sum())
        trained = base + change
        for name, dtype in _DTYPES.items():
            kept[name] += float(((trained.to(dtype).float() - base.to(dtype).float()) * change).sum())
    return {name: part / whole if whole else 1.0 for name, part in kept.items()}
