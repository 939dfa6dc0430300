"""A member's life: it joins, joins again whenever the link is lost, and leaves on a signal or when the run ends."""

import asyncio
import json
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import anyio
from loguru import logger
from websockets.asyncio.client import connect

from contracts.config import Config
from contracts.config.cluster import ClusterConfig
from contracts.joining.address import RunAddress
from contracts.joining.link import DismissalError, Link, LinkError, dismissal_in
from contracts.joining.messages import Leaving, Role, Warned, Welcome
from contracts.joining.shipping import LogShipper
from inflight_common.errors import ConfigError, DamagedFileError, RunError, leaf_errors
from inflight_common.runtime.event_loop import EventLoop
from inflight_common.runtime.stopping import stop
from inflight_common.runtime.waiting import Wait
from inflight_common.secrets import redact

_RETRY_S = 1.0


class Member(ABC):
    role: ClassVar[Role]

    def __init__(self, address: RunAddress, scratch: Path) -> None:
        self.address, self.scratch = address, scratch
        self.logs = scratch / "run" / "logs"
        self._shipper = LogShipper(self.logs)
        self._link: Link | None = None
        self._cluster, self._patience_s = ClusterConfig(), Config.model_fields["stall_timeout_s"].default

    @abstractmethod
    async def serve(self, link: Link, welcome: Welcome) -> None:
        """For as long as the link lasts. It has to keep receiving."""

    @abstractmethod
    async def drained(self) -> None:
        """Returns once the work under way is done."""

    def run(self) -> None:
        """Returns when the run is finished. After a signal it drains, and raises `KeyboardInterrupt`."""
        anyio.run(self._run, backend_options={"loop_factory": EventLoop})
        if stop.requested:
            raise KeyboardInterrupt

    async def _run(self) -> None:
        loop, signalled = asyncio.get_running_loop(), anyio.Event()

        def tell(message: str) -> None:
            if self._link:
                self._link.put(Warned(redact(message)))

        def on_warning(line: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(tell, str(line).rstrip())

        logger.add(on_warning, level="WARNING", format="{message}")
        with stop.deferred(lambda: loop.call_soon_threadsafe(signalled.set)):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._leave, signalled, tasks.cancel_scope)
                await self._stay_joined()
                tasks.cancel_scope.cancel()

    async def _leave(self, signalled: anyio.Event, life: anyio.CancelScope) -> None:
        await signalled.wait()
        if self._link:
            logger.info("leaving once the work under way is done, within {:g} s", self._cluster.stop_timeout_s)
            self._link.put(Leaving())
            with anyio.move_on_after(self._cluster.stop_timeout_s):
                await self.drained()
        life.cancel()

    async def _stay_joined(self) -> None:
        wait, told, dismissal = None, "", None
        while not (dismissal or stop.requested):
            try:
                await self._join()
            except* DismissalError as errors:
                dismissal = dismissal_in(errors)
            except* (LinkError, DamagedFileError) as errors:
                if self._link or not wait:
                    advice = "Check that its orchestrator is running, with this address in orchestrator.listen."
                    wait = Wait(f"the run at {self.address.url}", self._patience_s, advice)
                self._link = None
                if told != (told := str(leaf_errors(errors)[0])):
                    logger.warning("not joined to {}: {}. Trying again.", self.address.url, told)
                wait.check()
                await anyio.sleep(_RETRY_S)
        if dismissal and dismissal.refused:
            raise ConfigError(f"the run refuses this {self.role}: {dismissal.reason}")
        if dismissal:
            logger.info("ending, since {}", dismissal.reason)

    async def _join(self) -> None:
        with self.address.connecting():
            connection = await connect(**self.address.arguments(f"/{self.role}"))
        link = Link(connection, self._cluster.link_timeout_s)
        async with link.sending(), anyio.create_task_group() as tasks:
            welcome: Welcome = await link.receive(Welcome)
            config = Config.model_validate(json.loads(welcome.config))
            self._link, self._cluster, self._patience_s = link, config.cluster, config.stall_timeout_s
            link.timeout_s = config.cluster.link_timeout_s
            logger.info("joined the run at {}", self.address.url)
            tasks.start_soon(self._shipper.run, link)
            try:
                await self.serve(link, welcome)
            except* RunError as errors:  # it ends this process, and the run's user may not be watching that
                link.put(Warned(redact(str(leaf_errors(errors)[0]))))
                raise
