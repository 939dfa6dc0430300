"""Runs vLLM so that it never outlives this process, and says why if it dies."""

import json
import os
import shlex
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import httpx
from loguru import logger

from contracts.config import Config
from inference import guard
from inference.extension import BUSY_FOLDER_VARIABLE, STAGING_VARIABLE
from inference.vllm.command import EXTENSIONS, Command
from inference.vllm.failure import explain_exit
from inference.vllm.model_files import generation_config
from inflight_common.errors import CrashError
from inflight_common.runtime import clock
from inflight_common.runtime.doing import doing
from inflight_common.runtime.logs import output_to
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait

_STOP_GRACE_S = 2.0
_ANSWER_S = 5.0


def serve(command: Command, config: Config, key: str, log: Path) -> NoReturn:
    """Serve until interrupted. vLLM ending by itself is an error."""
    with tempfile.TemporaryDirectory(prefix="inflight-") as folder:
        scratch = Path(folder)
        for module, source in EXTENSIONS.items():
            shutil.copy(source, scratch / f"{module}.py")
        words = [*command.words, f"--generation-config={generation_config(config.model, scratch)}"]
        (busy := scratch / "busy").mkdir()
        environment = {
            **command.environment,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch), command.environment.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "VLLM_RPC_BASE_PATH": str(scratch),
            BUSY_FOLDER_VARIABLE: str(busy),
            STAGING_VARIABLE: json.dumps(python_command("inference.staging", str(scratch / "weights"))),
            **guard.Rules(key, config.inference.host, config.limits.request_mib, config.limits.nesting).as_variables(),
        }
        logger.debug("running {}", shlex.join(words))
        logger.info("vLLM's output goes to {}", log)
        start = log.stat().st_size if log.exists() else 0
        output = output_to(log, json_lines=False)
        with ManagedProcess(
            words, env=environment, on_output=output, grace_s=_STOP_GRACE_S, scratch=scratch
        ) as process:
            has_served = _wait_for_start(process, config, log)
            _watch_engine(process, config, key, busy)
        error = explain_exit(code := process.wait().code, log, start)
        raise CrashError(str(error)) if has_served or code < 0 else error


def _wait_for_start(process: ManagedProcess, config: Config, log: Path) -> bool:
    url = config.inference.own_url

    def settled() -> bool:
        with suppress(httpx.TransportError):
            return process.exit is not None or client.get(f"{url.removesuffix('/v1')}/health").is_success
        return False

    advice = f"See {log}, or raise inference.start_timeout_s."
    with httpx.Client(trust_env=False) as client:
        Wait("vLLM to start", config.inference.start_timeout_s, advice).block_until(settled, poll_s=0.5)
    if process.exit is not None:
        return False
    logger.info("serving {} at {}", config.model.name, url)
    vitals.running()
    doing("")
    return True


def _watch_engine(process: ManagedProcess, config: Config, key: str, busy: Path) -> None:
    """Until vLLM ends, beat whenever its engine answers, which /health does not ask. A frozen one ends the beat.

    An engine that takes an update answers nothing, and has `inference.reload_timeout_s` for it.
    """
    url = f"{config.inference.own_url.removesuffix('/v1')}/weight_info"
    answered, timeout_s = clock.now(), min(_ANSWER_S, config.cluster.heartbeat_timeout_s / 2)
    with httpx.Client(trust_env=False, headers={"Authorization": f"Bearer {key}"}, timeout=timeout_s) as client:
        while process.exit is None:
            try:
                client.get(url)
                answered = clock.now()
                vitals.beat()
            except httpx.TransportError:
                if any(busy.glob("*")) and clock.now() - answered < config.inference.reload_timeout_s:
                    vitals.beat()
            time.sleep(0.5)
