"""Parts that are started, and started again, together: the trainer's nodes, or any other part alone."""

from collections.abc import Callable, Sequence

from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from contracts.store.processes import Process
from inflight_common.errors import ExitCode, RunError, error_of
from inflight_common.runtime import clock
from inflight_common.runtime.vitals import State
from inflight_rl.supervisor.child import KILL_PATIENCE_S, Child, Part

_LONGEST_BACKOFF_S = 60.0


class Team:
    def __init__(self, parts: Sequence[Part], config: Config, folder: RunFolder, may_restart: Callable[[], bool]):
        self.role = parts[0].role
        self.children: list[Child] = []
        self._parts, self._config, self._folder, self._may_restart = parts, config.cluster, folder, may_restart
        self._restarts = 0
        self._in_a_row = 0  # restarts since a step was last published
        self._published = folder.weights.newest()
        self._restart_at: float | None = None
        self._recalled = False

    @property
    def finished(self) -> bool:
        """A server has no work of its own to finish."""
        ended_well = all(child.code == ExitCode.FINISHED for child in self.children)
        return self.role != "inference" and self._restart_at is None and ended_well

    def start(self) -> None:
        for child in self.children:
            child.close()
        self.children, self._restart_at = [], None
        for part in self._parts:
            self.children.append(Child(part, self._restarts, self._config.heartbeat_timeout_s))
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

        return [
            Process(self.role, 0, each.part.host or "", self.role, state(each), self._restarts, life=each.life)
            for each in self.children
        ]

    def _trouble_with(self, child: Child, listed: Sequence[Process]) -> str | None:
        if (code := child.code) is None:
            child.look(listed)
            return f"{child.part.name} {child.pulse.verdict}" if child.pulse.frozen else None
        if code == ExitCode.FINISHED and self.role != "inference":
            return None
        if not child.crashed:
            raise self._failure(child.fate(), code)
        return child.fate()

    def _plan_restart(self, cause: str) -> None:
        for child in self.children:
            child.end_within(0)  # a rank can't checkpoint without the others
        if (published := self._folder.weights.newest()) != self._published:
            self._published, self._in_a_row = published, 0
        cause, most = cause.removesuffix("."), self._config.max_restarts
        if self._in_a_row >= most:
            spent = f". It has had its {most} restarts (cluster.max_restarts) since the last step" if most else ""
            raise self._failure(cause + spent)
        if not self._may_restart():
            raise self._failure(cause)
        pause_s = min(self._config.restart_backoff_s * 2 ** min(self._in_a_row, 32), _LONGEST_BACKOFF_S)
        self._restarts += 1
        self._in_a_row += 1
        self._restart_at = clock.now() + pause_s
        logger.warning("{}. Restarting it in {:g} s ({} of {}).", cause, pause_s, self._in_a_row, most)

    def _restart_when_clear(self, restart_at: float, listed: Sequence[Process]) -> None:
        """What is left of its last life may hold a port, a lock or a GPU."""
        lives, overdue_s = {each.life for each in listed}, clock.now() - restart_at
        left = any(child.code is None or child.life in lives for child in self.children)
        if overdue_s >= (KILL_PATIENCE_S if left else 0):
            self.start()

    def _failure(self, cause: str, code: int = ExitCode.FAILED) -> RunError:
        return error_of(code, f"{cause.rstrip('.')}. The logs are in {self._folder.logs}.")
