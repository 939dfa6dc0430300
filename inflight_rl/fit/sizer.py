"""Asks the trainer's code for a config's sizes. That needs torch, and so has a process of its own."""

import select
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from contracts.config import Config
from contracts.sizes import SizeRequest, Sizes
from inflight_common.errors import RunError, error_of
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command

Sizer = Callable[[Config, bool], Sizes]  # the flag asks for a trace

_TIMEOUT_S = 1800
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "CUDA_VISIBLE_DEVICES": ""}


@contextmanager
def sizer() -> Iterator[Sizer]:
    command = python_command("trainer.fit")
    process = ManagedProcess(command, _QUIET, grace_s=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, on_output=str)

    def ask(config: Config, trace: bool) -> Sizes:
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(SizeRequest(config.as_written(), trace)) + b"\n")
            process.stdin.flush()
        if not select.select([process.stdout], [], [], _TIMEOUT_S)[0]:
            raise RunError(f"the trace of the trainer's step took over {_TIMEOUT_S} s.")
        if not (line := process.stdout.readline()):
            exit = process.wait()
            raise error_of(exit.code, exit.failure or f"the process that traces the trainer's step {exit}")
        return msgspec.json.decode(line, type=Sizes)

    with process:
        yield ask
