"""What a rank's failure means: whose fault it is, and whether starting again can help."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from contracts.config import Config
from inflight_common.errors import ExitCode, RunError, error_of
from inflight_common.host.disk import full_disk
from inflight_common.runtime.process import part_exit_code
from trainer.model.resources import LESS_MEMORY
from trainer.world import ProcessGroupError

_NO_MEMORY = re.compile("can't allocate memory|(?i:cuda.*out of memory)")
_DEVICE_FAULT = re.compile("CUDA error|CUBLAS_STATUS|nccl(UnhandledCuda|System|Internal)Error")
_MISUSE = re.compile("device-side assert|ncclInvalid")
_LOST = re.compile("(?i)gloo|by peer|pair closure")


class RankFailure(NamedTuple):
    is_secondary: bool  # it may follow from another rank's failure
    code: int
    message: str


STOPPED = RankFailure(True, ExitCode.INTERRUPTED, "")


def describe(error: BaseException, rank: int, log: Path, config: Config) -> RankFailure:
    """A step is a function of files, so its errors repeat. Only a fault of the disk, a device or a peer may pass."""
    error = full_disk(error) or error
    if isinstance(error, RunError):
        is_secondary = (
            isinstance(error, ProcessGroupError) and config.trainer.nodes > 1
        )  # this node's launcher can't tell
        return RankFailure(is_secondary, part_exit_code(error), str(error))
    text, loss = str(error).strip(), config.trainer.algorithm.loss
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_MEMORY.search(text):
        return RankFailure(False, ExitCode.FAILED, f"rank {rank} ran out of memory. {LESS_MEMORY}")
    # NCCL's own words come last.
    words = " ".join(text.split()) if isinstance(error, torch.distributed.DistError) else text.partition("\n")[0]
    cause = f"{type(error).__name__}: {words.rstrip('.')}. The traceback is in {log}."
    if _DEVICE_FAULT.search(text) and not _MISUSE.search(text):
        return RankFailure(False, part_exit_code(error), f"rank {rank}: {cause}")
    if ":" in loss and (line := _last_line(error, re.split("[.:]", loss)[0])):
        return RankFailure(False, ExitCode.FAILED, f"the loss {loss} failed at {line}: {cause} Mend it, and run again.")
    if (isinstance(error, torch.distributed.DistError) or _LOST.search(text)) and not _MISUSE.search(text):
        message = f"rank {rank} lost another rank, which died or froze. See the other ranks' logs, beside {log}."
        return RankFailure(True, ExitCode.CRASHED, message)
    if isinstance(error, OSError | SafetensorError) or _last_line(error, "contracts.store"):
        return RankFailure(False, part_exit_code(error), f"rank {rank}: {cause}")
    after_own_loss = ":" in loss and (_last_line(error, "torch.autograd") or _last_line(error, "trainer.losses"))
    hint = f" Check what your loss, {loss}, returns, and that it changes no tensor in place." if after_own_loss else ""
    return RankFailure(False, ExitCode.FAILED, f"rank {rank}: {cause}{hint}")


def reported_failure(failures: Sequence[RankFailure]) -> RunError:
    first = min(failures)
    return error_of(first.code, first.message)


def _last_line(error: BaseException, package: str) -> str | None:
    """The innermost line of that package's code on the error's way."""
    lines = [
        f"{frame.f_code.co_filename}:{number}"
        for frame, number in traceback.walk_tb(error.__traceback__)
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")
    ]
    return lines[-1] if lines else None
