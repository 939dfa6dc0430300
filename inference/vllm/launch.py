"""Runs vLLM so that it never outlives this process, and says why if it dies."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import httpx
from loguru import logger

from contracts.config import Config
from contracts.process import python_command
from contracts.waiting import Wait
from inference import guard
from inference.vllm.command import EXTENSIONS, Command
from inference.vllm.failure import explain_exit

_STOP_GRACE_S = 2.0


def serve(command: Command, config: Config, key: str, log: Path) -> NoReturn:
    """Serve until interrupted. vLLM ending by itself is an error."""
    with _kept_group() as (group, scratch), log.open("ab") as output:
        for module, source in EXTENSIONS.items():
            shutil.copy(source, scratch / f"{module}.py")
        environment = {
            **command.environment,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch), command.environment.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "VLLM_RPC_BASE_PATH": str(scratch),
            guard.KEY_VARIABLE: key,
            guard.HOST_VARIABLE: config.inference.host,
        }
        logger.debug("running {}", shlex.join(command.words))
        logger.info("vLLM's output goes to {}", log)
        start = output.tell()
        process = subprocess.Popen(
            command.words, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=group
        )
        try:
            _wait_for_start(process, config, log)
            raise explain_exit(process.wait(), log, start)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_GRACE_S)


@contextmanager
def _kept_group() -> Iterator[tuple[int, Path]]:
    """A process group and a private folder that end with the block, or with this process."""
    scratch = tempfile.mkdtemp(prefix="inflight-")
    command = python_command("inference.vllm.keeper", scratch)
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as keeper:
        try:
            yield keeper.pid, Path(scratch)
        finally:
            if keeper.poll() is not None:  # someone killed it
                shutil.rmtree(scratch, ignore_errors=True)
                with suppress(ProcessLookupError):
                    os.killpg(keeper.pid, signal.SIGKILL)


def _wait_for_start(process: subprocess.Popen[bytes], config: Config, log: Path) -> None:
    url = config.inference.own_url

    def settled() -> bool:
        with suppress(httpx.TransportError):
            return process.poll() is not None or client.get(f"{url.removesuffix('/v1')}/health").is_success
        return False

    advice = f"See {log}, or raise inference.start_timeout_s."
    with httpx.Client(trust_env=False) as client:
        Wait("vLLM to start", config.inference.start_timeout_s, advice).block_until(settled, poll_s=0.5)
    if process.poll() is None:
        logger.info("serving {} at {}", config.model.name, url)
