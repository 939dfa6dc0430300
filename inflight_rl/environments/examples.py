"""Each training example, as its environment reads it."""

import subprocess

import anyio
import msgspec

from contracts.config import Config
from inflight_common.errors import RunError
from inflight_common.runtime.process import child_environment, python_command
from orchestrator.scheduling.preflight import check_environments
from orchestrator.scheduling.workers import venvs


def print_examples(config: Config) -> int:
    """Returns an exit code, since a process that fails has said why."""
    check_environments(config)
    for env in config.orchestrator.env:
        python = anyio.run(venvs.interpreter, env.venv, env.label)
        try:
            code = subprocess.run(
                python_command("orchestrator.worker.listing", python=str(python.path)),
                input=msgspec.msgpack.encode([env.label, env.id, env.args, config.orchestrator.holds_out(env)]),
                env=child_environment(**python.variables),
                timeout=config.stall_timeout_s,
            ).returncode
        except subprocess.TimeoutExpired:
            raise RunError(f'the environment "{env.label}" did not list its examples within stall_timeout_s.') from None
        if code < 0:
            raise RunError(f'the environment "{env.label}" died of signal {-code} while it loaded.')
        if code:
            return code
    return 0
