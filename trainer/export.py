"""`rl export RUN OUT`: published weights as a plain model folder, or a LoRA adapter by itself."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from loguru import logger

from contracts.store import checksums, files, replica
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_common.runtime.process import run_main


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
    checksums.verify(folder.weights.folder(step))
    source, manifest, config = folder.weights.folder(step), folder.weights.manifest(step), folder.saved_config()
    if adapter and not manifest.adapter:
        raise ConfigError(f"{run} trained the whole model, so it has no adapter. Leave out --adapter.")
    from trainer.saving import conversion, generation  # torch takes seconds to import, so the refusals come first

    try:
        with files.staged_folder(out.resolve()) as staged, ExitStack() as scratch:
            if not manifest.whole:
                place = scratch.enter_context(tempfile.TemporaryDirectory(dir=staged))
                source = replica.rebuild(folder.weights, step, Path(place))
            if manifest.adapter and not adapter:
                dtype = conversion.merge(source, staged, config, dtype, manifest.dtype)
            elif dtype is None or dtype == manifest.dtype:
                conversion.copy(source, staged)
            else:
                conversion.convert(source, staged, config, dtype, manifest.dtype)
            generation.name_end_tokens(source, staged, config)
    except OSError as error:
        raise ConfigError(f"can't export step {step} to {out}: {error}") from None
    logger.info("{}step {} is in {}, in {}", "the adapter of " * adapter, step, out, dtype or manifest.dtype)


def _main(run: str, out: str, **options: Any) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    export(Path(run), Path(out), **options)


if __name__ == "__main__":
    run_main("export", lambda: _main(**json.loads(sys.argv[1])))
