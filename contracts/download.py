"""Downloads a hub model once, with progress, before the processes that would each wait for it in silence."""

import io
import json
import os
from pathlib import Path
from typing import Any

from loguru import logger

from contracts.doing import doing

_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


def download_model(name: str) -> None:
    """A failure is left for the loaders to meet, who know what they can do without."""
    if Path(name).exists() or _is_cached(name):
        return
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    what, bars = f"downloading {name}", []

    class Reported(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords |= {"disable": False, "file": io.StringIO()}
            super().__init__(*arguments, **keywords)  # type: ignore[no-untyped-call]
            bars.extend([self] if self.unit == "B" else [])

        def display(self, *_: Any, **__: Any) -> None:
            if bars:  # one counts the bytes received, and another those written
                doing(what, max(bar.n for bar in bars), max(bar.total or 0 for bar in bars) or None, "B")

    logger.info("{}", what)
    doing(what)
    try:
        snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=["*/*"], tqdm_class=Reported)
    except Exception as error:  # the hub's client raises many unrelated types
        logger.warning("the download of {} failed: {}", name, error)
    finally:
        doing("")


def _is_cached(name: str) -> bool:
    from huggingface_hub import constants, try_to_load_from_cache

    def cached(file: str) -> str | None:
        found = try_to_load_from_cache(name, file)
        return os.fspath(found) if isinstance(found, str) else None

    if constants.HF_HUB_OFFLINE or cached("model.safetensors") or cached("pytorch_model.bin"):
        return True
    index = cached("model.safetensors.index.json") or cached("pytorch_model.bin.index.json")
    return index is not None and all(map(cached, set(json.loads(Path(index).read_bytes())["weight_map"].values())))
