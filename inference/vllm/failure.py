"""Finds the cause of vLLM's death in its output, where it lies under the tracebacks of several processes."""

import re
import signal
from pathlib import Path

from inflight_common.errors import ConfigError, RunError
from inflight_common.host.cuda_driver import DRIVER_ADVICE
from inflight_common.runtime.managed import Exit

_TAIL_BYTES = 200_000
_SHOWN = 3
_ERROR = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): \S.*|\bValue error, .*|\S+ proc \S+ died unexpectedly.*")
# What each process says when the one below it has failed.
_ECHO = re.compile(r"See (?:stack trace|root cause)|EngineDeadError|RuntimeError: cancelled")
_ARGPARSE_EXIT = 2
_ADVICE = {
    r"driver .*(?:too old|insufficient)|unsupported display driver|unsupported toolchain": DRIVER_ADVICE,
    r"KV cache is needed|No available memory for the cache": (
        "Lower model.max_seq_len, or raise inference.vllm.gpu_memory_utilization or inference.kv_cache_gib."
    ),
    r"out of memory|less than (?:desired|requested)": (
        "Lower inference.vllm.gpu_memory_utilization or inference.kv_cache_gib, or free the memory that others hold."
    ),
    r"derived max_model_len": "Lower model.max_seq_len.",
    r"invalid tool call parser": "Correct inference.vllm.tool_call_parser.",
    r"error: (?:unrecognized|argument)": "Correct inference.vllm.args.",
}


def explain_exit(code: int, log: Path, start: int) -> RunError:
    """`start` is where this server's output begins in the log."""
    with log.open("a+b") as file:
        size = file.tell()
        file.seek(max(start if start <= size else 0, size - _TAIL_BYTES))  # the log may have been cut since
        text = file.read().decode(errors="replace")
    if code == -signal.SIGKILL:
        return RunError(f"vLLM was killed, perhaps by the kernel for lack of memory. Its output is in {log}.")
    found = (_ERROR.search(line) for line in text.splitlines() if "WARNING " not in line)  # some quote an error
    errors = [match[0] for match in found if match and not _ECHO.search(match[0])]
    causes = list(dict.fromkeys(errors))[-_SHOWN:] or text.strip().splitlines()[-_SHOWN:]
    cause = "".join(f"\n  {line[:600]}" for line in causes)
    advice = next((f"{advice} " for pattern, advice in _ADVICE.items() if re.search(pattern, cause)), "")
    kind = ConfigError if code == _ARGPARSE_EXIT else RunError
    return kind(f"vLLM {Exit(code)}:{cause}\n{advice}Its whole output is in {log}.")
