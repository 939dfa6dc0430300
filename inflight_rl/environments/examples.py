"""Each training example, as its environment reads it."""

import anyio
import msgspec

from contracts.config import Config
from inflight_common.errors import RunError
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import python_command
from orchestrator.scheduling.preflight import check_environments
from orchestrator.scheduling.workers import venvs


def print_examples(config: Config) -> int:
    """Returns an exit code, since a process that fails has said why."""
    check_environments(config, needs_one=True)
    for env in config.orchestrator.env:
        python = anyio.run(venvs.interpreter, env.own_venv, env.label)
        command = python_command("orchestrator.worker.listing", python=str(python.path))
        asked = msgspec.msgpack.encode([env.label, env.id, env.args, config.orchestrator.holds_out(env)])
        try:
            with ManagedProcess(command, python.variables, grace_s=0, input=asked) as process:
                exit = process.wait(config.stall_timeout_s)
        except TimeoutError:
            raise RunError(f'the environment "{env.label}" did not list its examples within stall_timeout_s.') from None
        if exit.code < 0:
            raise RunError(f'the environment "{env.label}" {exit} while it loaded.')
        if exit.code:
            return exit.code
    return 0
