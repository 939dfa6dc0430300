"""`rl export RUN OUT`: published weights as a plain model folder, or a LoRA adapter by itself."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from loguru import logger

from contracts.config import Config
from contracts.config.vllm_args import apply_overrides
from contracts.store import checksums, files
from contracts.store.folder import RunFolder
from contracts.store.weights import MANIFEST
from inflight_common.errors import ConfigError
from inflight_common.runtime.process import run_main

_ENOUGH = 0.95  # of what was learned
_ADAPTER_FILE = "adapter_model.safetensors"


def export(run: Path, out: Path, step: int | None = None, dtype: str | None = None, adapter: bool = False) -> None:
    folder = RunFolder.open(run)
    versions = folder.weights.versions()
    if not versions:
        raise ConfigError(f"{run} has published no weights yet. Train for a step first.")
    step = versions[-1] if step is None else step
    if step not in versions:
        raise ConfigError(f"{run} has no weights of step {step}. Choose from {', '.join(map(str, versions))}.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ConfigError(f"{out} already exists. Name a new or empty folder.")
    folder.weights.verify(step)
    source, manifest, config = folder.weights.folder(step), folder.weights.manifest(step), folder.saved_config()
    if adapter and not manifest.adapter:
        raise ConfigError(f"{run} trained the whole model, so it has no adapter. Leave out --adapter.")
    try:
        with files.staged_folder(out.resolve()) as staged:
            if manifest.adapter and not adapter:
                dtype = _merge(source, staged, config, dtype, manifest.dtype)
            elif dtype is None or dtype == manifest.dtype:
                _copy(source, staged)
            else:
                _convert(source, staged, config, dtype, manifest.dtype)
            _name_end_tokens(source, staged, config)
    except OSError as error:
        raise ConfigError(f"can't export step {step} to {out}: {error}") from None
    logger.info("{}step {} is in {}, in {}", "the adapter of " * adapter, step, out, dtype or manifest.dtype)


def _copy(source: Path, out: Path) -> None:
    shutil.copytree(source, out, ignore=shutil.ignore_patterns(MANIFEST, checksums.NAME), dirs_exist_ok=True)


def _merge(source: Path, out: Path, config: Config, dtype: str | None, published: str) -> str:
    """Returns the dtype that it chose."""
    from peft import PeftConfig, PeftModel
    from peft.tuners.lora import LoraLayer
    from transformers import AutoConfig

    from trainer.saving.rounding import shares_kept

    name = PeftConfig.from_pretrained(source).base_model_name_or_path
    settings = AutoConfig.from_pretrained(name)
    apply_overrides(settings, config.inference.vllm.hf_overrides)
    # In float32, so that the sum is rounded only once.
    model = PeftModel.from_pretrained(_load(name, config=settings, dtype="float32"), source)
    layers = (layer for layer in model.modules() if isinstance(layer, LoraLayer))
    kept = shares_kept((layer.get_base_layer().weight, layer.get_delta_weight("default")) for layer in layers)
    dtype = dtype or (published if kept[published] >= _ENOUGH else "float32")
    _save(model.merge_and_unload(), source, out, dtype)
    _report(kept, dtype, "--dtype float32, or --adapter")
    return dtype


def _convert(source: Path, out: Path, config: Config, dtype: str, published: str) -> None:
    from safetensors.torch import load_file, save

    from trainer.saving.rounding import DTYPES, shares_kept

    if dtype == "float32":
        logger.warning("the run published {}, and float32 brings back nothing that was rounded off then.", published)
    kept: dict[str, float] | None
    if (source / _ADAPTER_FILE).exists():
        tensors = load_file(source / _ADAPTER_FILE)
        _copy(source, out)
        converted = {name: each.to(DTYPES[dtype]) for name, each in tensors.items()}
        (out / _ADAPTER_FILE).write_bytes(save(converted, {"format": "pt"}))
        kept = shares_kept((each * 0, each) for name, each in tensors.items() if ".lora_B." in name)  # B starts at 0
    else:
        model = _load(source, dtype="auto")
        kept = _kept_of_whole_model(model, config)
        _save(model, source, out, dtype)
    if kept:
        _report(kept, dtype, f"--dtype {published}")


def _kept_of_whole_model(model: Any, config: Config) -> dict[str, float] | None:
    from trainer.saving.rounding import shares_kept

    try:
        base = _load(config.model.name, dtype="auto")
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


def _load(name: Path | str, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, **options)


def _save(model: Any, source: Path, out: Path, dtype: str) -> None:
    from transformers import AutoTokenizer, GenerationConfig

    from trainer.saving.rounding import DTYPES

    for name, weight in model.named_parameters():  # a buffer keeps its own dtype, as in published weights
        weight.data = weight.data.to(DTYPES[dtype])
        if weight.isinf().any():
            raise ConfigError(f"{name} has a value that {dtype} can't hold. Choose another --dtype.")
    model.generation_config = GenerationConfig()  # `save_pretrained` refuses many models' own, which is written later
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)


def _name_end_tokens(source: Path, out: Path, config: Config) -> None:
    """A stop string that is one special token, and that every environment used, is an end token too."""
    from transformers import AutoTokenizer

    from trainer.saving.generation import load_generation_config, save_generation_config

    tokenizer = AutoTokenizer.from_pretrained(source)
    stops = [config.orchestrator.sampling_of(env).stop for env in config.orchestrator.env]
    tokens = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if stops and all(text in s for s in stops)}
    save_generation_config(load_generation_config(source), tokenizer, out, tokens.values())
    if others := sorted({text for each in stops for text in each} - tokens.keys()):
        logger.warning("in training, replies also ended at {}. Pass those as stop strings when you sample.", others)


def _main(run: str, out: str, **options: Any) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    export(Path(run), Path(out), **options)


if __name__ == "__main__":
    run_main("export", lambda: _main(**json.loads(sys.argv[1])))
