"""Clears a sandbox of what its agent left to get at the tests, which Harbor runs in that same sandbox by default."""

import os
from contextlib import suppress
from typing import Any

from orchestrator.worker.envs.remote.servers import FrameworkError

_TIMEOUT_S = 60
_HOSTS_NAMESPACE = "pid:[4026531836]"  # Linux gives the first one this number
_EACH_PROCESS = """for folder in /proc/[0-9]*; do
  stat=$(<$folder/stat) || continue
  pid=${folder#/proc/}; read -r _ parent _ session _ <<<"${stat##*) }"
"""
_SURVEY = f"""readlink /proc/self/ns/pid; [ -e /tests ] && echo own || echo none
{_EACH_PROCESS}  [ $session != $$ ] && echo $pid $session
done; true"""
# All are stopped first, or one that keeps forking would stay ahead. The task's own services and their children stay.
_END_PROCESSES = f"""kill -STOP -1
{_EACH_PROCESS}  [[ " $SESSIONS " = *" $session "* || " $PARENTS " = *" $parent "* ]] && continue
  [[ $pid = 1 || $pid = $$ ]] || kill -KILL $pid
done; kill -CONT -1
"""


class Leftovers:
    def __init__(self, trial: Any, end_processes: bool) -> None:
        from harbor.trial.hooks import TrialEvent

        self._trial, self._end_processes = trial, end_processes
        trial.add_hook(TrialEvent.VERIFICATION_START, self._clear)
        if trial.task.has_steps:  # a step may start services, and the agent's own have to last to the next
            trial.add_hook(TrialEvent.AGENT_START, self._survey)
            return
        set_up = trial.agent.setup

        async def survey_and_set_up(**arguments: Any) -> None:
            """Harbor has no hook before this, which may start the very shell that the model types in."""
            await self._survey()
            await set_up(**arguments)

        trial.agent.setup = survey_and_set_up

    def _tests_share_the_sandbox(self) -> bool:
        from harbor.models.task import verifier_mode

        config = self._trial.task.config
        if self._trial.task.has_steps:
            step = config.steps[len(self._trial.result.step_results) - 1]
            mode = verifier_mode.resolve_step_verifier_mode(config, step)
        else:
            mode = verifier_mode.resolve_task_verifier_mode(config)
        return bool(mode == verifier_mode.VerifierEnvironmentMode.SHARED)

    async def _survey(self, _: object = None) -> None:
        if not self._tests_share_the_sandbox():
            return
        namespace, tests, *lines = (await self._run(_SURVEY)).splitlines()
        if self._end_processes and namespace in (_HOSTS_NAMESPACE, _own_namespace()):
            raise FrameworkError("the sandbox shares its host's processes. Set keep_processes = true in args")
        processes = [line.split() for line in lines]
        self._has_own_tests = tests == "own"
        self._spared = {
            "PARENTS": " ".join(pid for pid, _ in processes if pid != "1"),  # an orphan's parent is 1
            "SESSIONS": " ".join(session for _, session in processes if session != "0"),
        }

    async def _clear(self, _: object) -> None:
        if not self._tests_share_the_sandbox():
            return
        ending = _END_PROCESSES if self._end_processes else ""
        await self._run(ending + ("true" if self._has_own_tests else "rm -rf /tests"), self._spared)

    async def _run(self, script: str, variables: dict[str, str] | None = None) -> str:
        sandbox = self._trial.agent_environment
        done = await sandbox.exec(f"exec 2>/dev/null\n{script}", env=variables, timeout_sec=_TIMEOUT_S, user="root")
        if done.return_code:
            raise FrameworkError(f"the sandbox could not be cleared for its tests: {done.stdout or done.stderr}")
        return str(done.stdout or "")


def _own_namespace() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")  # noqa: PTH115
    return ""
