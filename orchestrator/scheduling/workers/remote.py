"""A worker on another host, as the orchestrator sees it, and the messages that relay it.

Each life of a worker process has a number of its own, so that nothing meant for one reaches the next.
"""

from collections.abc import Callable
from dataclasses import dataclass

from loguru import logger
from msgspec import Struct

from orchestrator.protocol.messages import Command, Loaded, Report
from orchestrator.scheduling.workers.handle import Death


class ToWorker(Struct, tag=True):
    number: int
    command: Command


class WorkerLoaded(Struct, tag=True):
    number: int
    label: str
    uses: list[bool]  # for evaluation or not
    loaded: Loaded


class FromWorker(Struct, tag=True):
    number: int
    report: Report


class WorkerDied(Struct, tag=True):
    number: int
    death: Death


@dataclass(eq=False)
class RemoteWorker:
    label: str
    number: int
    put: Callable[[ToWorker], None]
    ready: bool = True
    open_groups: int = 0

    def send(self, command: Command) -> None:
        self.put(ToWorker(self.number, command))


@dataclass(eq=False)
class Vacancy:
    """Holds the groups of an environment with `joined_only` while it has no worker. `stall_timeout_s` ends that."""

    label: str
    ready: bool = False
    open_groups: int = 0
    has_told: bool = False

    def send(self, command: Command) -> None:
        if not self.has_told:
            self.has_told = True
            logger.warning('"{}" has joined_only, and no worker. Its groups wait for `rl worker --join`.', self.label)
