"""`rl export RUN OUT`: published weights as a plain model folder, with a LoRA adapter merged in."""

import argparse
import os
import shutil
from pathlib import Path

from loguru import logger

from contracts.errors import ConfigError
from contracts.runtime.process import run_main
from contracts.store import checksums, files
from contracts.store.folder import RunFolder
from contracts.store.weights import MANIFEST


def export(run: Path, out: Path, step: int | None = None) -> None:
    weights = RunFolder.open(run).weights
    versions = weights.versions()
    if not versions:
        raise ConfigError(f"{run} has published no weights yet. Train for a step first.")
    step = versions[-1] if step is None else step
    if step not in versions:
        raise ConfigError(f"{run} has no weights of step {step}. Choose from {', '.join(map(str, versions))}.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ConfigError(f"{out} already exists. Name a new or empty folder.")
    weights.verify(step)
    manifest = weights.manifest(step)
    try:
        with files.staged_folder(out.resolve()) as staged:
            if manifest.adapter:
                _merge(weights.folder(step), staged, manifest.dtype)
            else:
                ours = shutil.ignore_patterns(MANIFEST, checksums.NAME)
                shutil.copytree(weights.folder(step), staged, ignore=ours, dirs_exist_ok=True)
    except OSError as error:
        raise ConfigError(f"can't export step {step} to {out}: {error}") from None
    logger.info("step {} is in {}", step, out)


def _merge(adapter: Path, out: Path, dtype: str) -> None:
    import torch
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    # In float32, so that the sum is rounded only once.
    base = AutoModelForCausalLM.from_pretrained(
        PeftConfig.from_pretrained(adapter).base_model_name_or_path, dtype=torch.float32
    )
    model = PeftModel.from_pretrained(base, adapter).merge_and_unload().to(getattr(torch, dtype))
    # `save_pretrained` refuses settings that many models ship with, such as a temperature without sampling.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(out)
    generation.to_json_file(out / "generation_config.json")
    AutoTokenizer.from_pretrained(adapter).save_pretrained(out)


def _main() -> None:
    parser = argparse.ArgumentParser("rl export", description="Write a run's weights as a plain model folder.")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument("--step", type=int, metavar="N", help="by default, the newest")
    arguments = parser.parse_args()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    export(arguments.run, arguments.out, arguments.step)


if __name__ == "__main__":
    run_main("export", _main)
