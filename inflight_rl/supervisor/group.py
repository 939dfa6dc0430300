"""Parts that are started, and started again, together: the trainer's nodes, or any other part alone."""

from collections.abc import Callable, Sequence

from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from contracts.store.processes import Process
from inflight_common.errors import ExitCode, RunError, error_of
from inflight_common.runtime import clock
from inflight_common.runtime.doing import Doing
from inflight_common.runtime.managed import KILL_PATIENCE_S
from inflight_common.runtime.preloading import Preloader
from inflight_common.runtime.restarts import RestartPolicy
from inflight_common.runtime.vitals import State
from inflight_rl.supervisor.part import Child, Part


class RestartGroup:
    def __init__(self, parts: Sequence[Part], config: Config, folder: RunFolder, may_restart: Callable[[], bool]):
        self.role, self.only_serves = parts[0].role, parts[0].only_serves
        self.children: list[Child] = []
        self._parts, self._config, self._folder, self._may_restart = parts, config.cluster, folder, may_restart
        self._policy = RestartPolicy(config.cluster.max_restarts, config.cluster.restart_backoff_s)
        self._restarts = 0
        self._published = folder.weights.newest()
        self._restart_at: float | None = None
        self._recalled = False

    @property
    def finished(self) -> bool:
        ended_well = bool(self.children) and all(child.finished for child in self.children)
        return not self.only_serves and self._restart_at is None and ended_well

    def start(self, preloader: Preloader | None = None) -> None:
        self.children, self._restart_at = [], None
        for part in self._parts:
            self.children.append(Child(part, self._restarts, self._config.heartbeat_timeout_s, preloader))
            logger.debug("started {}", part.name)

    def tend(self, listed: Sequence[Process]) -> None:
        """Raises a failure that no restart will mend."""
        if self._restart_at is not None:
            self._restart_when_clear(self._restart_at, listed)
        elif cause := next(filter(None, (self._trouble_with(child, listed) for child in self.children)), None):
            self._plan_restart(cause)

    def recall(self) -> None:
        """It has finished, and is needed after all. Only if that happens again does it count as a restart."""
        cause = f"the {self.role} had finished, and the run needs it again"
        if self._recalled:
            self._plan_restart(cause)
        else:
            logger.info("{}", cause)
            self._recalled, self._restart_at = True, clock.now()
            self._restarts += 1

    def as_listed(self) -> list[Process]:
        def state(child: Child) -> State:
            return "restarting" if self._restart_at is not None else child.state

        if not self.children:  # it waits for the preloader
            return [Process(self.role, 0, "", self.role, doing=Doing("importing its libraries"), life="unborn")]
        return [
            Process(self.role, 0, each.part.host or "", self.role, state(each), self._restarts, life=each.life)
            for each in self.children
        ]

    def _trouble_with(self, child: Child, listed: Sequence[Process]) -> str | None:
        if (exit := child.exit) is None:
            child.look(listed)
            return f"{child.part.name} {child.watchdog.verdict}" if child.watchdog.frozen else None
        if child.finished:
            return f"{child.part.name} exited before the run was finished" if self.role == "inference" else None
        if not exit.crashed:
            raise self._failure(f"{child.part.name} {exit}", exit.code)
        return f"{child.part.name} {exit}"

    def _plan_restart(self, cause: str) -> None:
        for child in self.children:
            child.end_within(0)  # a rank can't checkpoint without the others
        if (published := self._folder.weights.newest()) != self._published:
            self._published = published
            self._policy.progressed()
        cause, most = cause.removesuffix("."), self._config.max_restarts
        if (pause_s := self._policy.failed()) is None:
            spent = f". It has had its {most} restarts (cluster.max_restarts) since the last step" if most else ""
            raise self._failure(cause + spent)
        if not self._may_restart():
            raise self._failure(cause)
        self._restarts += 1
        self._restart_at = clock.now() + pause_s
        logger.warning("{}. Restarting it in {:g} s ({} of {}).", cause, pause_s, self._policy.in_a_row, most)

    def _restart_when_clear(self, restart_at: float, listed: Sequence[Process]) -> None:
        """What is left of its last life may hold a port, a lock or a GPU."""
        lives, overdue_s = {each.life for each in listed}, clock.now() - restart_at
        left = any(child.exit is None or child.life in lives for child in self.children)
        if overdue_s >= (KILL_PATIENCE_S if left else 0):
            self.start()

    def _failure(self, cause: str, code: int = ExitCode.FAILED) -> RunError:
        return error_of(code, f"{cause.rstrip('.')}. The logs are in {self._folder.logs}.")
