"""Downloads a hub model once, with progress, before the processes that would each wait for it in silence."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from loguru import logger

from inflight_common.errors import RunError
from inflight_common.runtime.doing import doing
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command, run_main

_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


def download_model(name: str) -> None:
    """A failure is left for the loaders to meet, who know what they can do without."""
    if Path(name).exists() or _is_cached(name):
        return
    what = f"downloading {name}"
    logger.info("{}", what)
    doing(what)
    # In a process of its own, since the hub's threads would hold up Ctrl-C until their files are whole.
    command = python_command("inflight_rl.launch.download", name)
    with ManagedProcess(command, grace_s=0, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            for line in process.stdout or ():
                if progress := re.fullmatch(rb"(\d+) (\d+)\n", line):
                    doing(what, int(progress[1]), int(progress[2]) or None, "B")
            if (exit := process.wait()).code:
                logger.warning("the download of {} {}", name, exit)
        finally:
            doing("")


def _download(name: str) -> None:
    """Prints the bytes done and due, a line at a time."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    bars: list[Any] = []

    class Printed(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            # Every update is printed, or a download that stalls would hide its last burst.
            keywords |= {"disable": False, "file": io.StringIO(), "mininterval": 0, "miniters": 1}
            super().__init__(*arguments, **keywords)  # type: ignore[no-untyped-call]
            if self.unit == "B":  # one counts the bytes received, and another those written
                bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            if bars:
                os.write(1, b"%d %d\n" % (max(bar.n for bar in bars), max(bar.total or 0 for bar in bars)))

    try:
        snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=["*/*"], tqdm_class=Printed)
    except Exception as error:  # the hub's client raises many unrelated types
        raise RunError(" ".join(f"{type(error).__name__}: {error}".split())) from None


def _is_cached(name: str) -> bool:
    from huggingface_hub import constants, try_to_load_from_cache

    def cached(file: str) -> str | None:
        found = try_to_load_from_cache(name, file)
        return os.fspath(found) if isinstance(found, str) else None

    if constants.HF_HUB_OFFLINE or cached("model.safetensors") or cached("pytorch_model.bin"):
        return True
    index = cached("model.safetensors.index.json") or cached("pytorch_model.bin.index.json")
    return index is not None and all(map(cached, set(json.loads(Path(index).read_bytes())["weight_map"].values())))


if __name__ == "__main__":
    run_main("download", lambda: _download(sys.argv[1]))
