"""`inference --join URL`: a server for a run whose folder this host can't see. The server itself is our child."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from loguru import logger

from contracts.config import Config, load_config
from contracts.joining.address import RunAddress
from contracts.joining.fetching import fetching, local_values
from contracts.joining.link import Link, LinkError
from contracts.joining.member import Member
from contracts.joining.messages import Serving, Stage, Staged, Welcome
from contracts.store import replica
from inference.guard import is_loopback
from inflight_common.errors import DamagedFileError, error_of
from inflight_common.http import Connections, TransportError
from inflight_common.runtime.logs import output_to_terminal
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.process import RESTARTS_VARIABLE, python_command
from inflight_common.runtime.restarts import RestartPolicy
from inflight_common.runtime.waiting import Wait

_POLL_S = 0.2
_IDLE_POLLS = 5  # in a row, since a call may be on its way
_MOST_REQUESTS = 16  # the orchestrator waits for each answer, unless it has given up on it
_BUSY = re.compile(rb"^vllm:num_requests_(?:running|waiting)\{.*\} (?!0\.0$)", re.MULTILINE)


class ServerHost(Member):
    role = "server"

    def __init__(self, address: RunAddress, scratch: Path, overrides: Sequence[str], advertised: str | None) -> None:
        super().__init__(address, scratch)
        self._overrides, self._advertised = overrides, advertised
        self._seed = secrets.randbits(31)  # hosts made from one image may agree in all else that seeds a server
        self._server: tuple[Config, ManagedProcess] | None = None  # it outlasts a link, since a start takes minutes
        self._restarts = RestartPolicy()
        self._starts = 0

    def run(self) -> None:
        try:
            super().run()
        finally:
            if self._server:
                self._server[1].close()

    async def serve(self, link: Link, welcome: Welcome) -> None:
        asking, requests = anyio.create_memory_object_stream[Stage](_MOST_REQUESTS)
        async with asking, requests, anyio.create_task_group() as tasks:
            tasks.start_soon(self._work, link, welcome, requests)
            while True:
                await asking.send(await link.receive(Stage))

    def command(self, config_file: Path) -> list[str]:
        return python_command("inference", str(config_file))

    async def drained(self) -> None:
        idle = 0
        while self._server and idle < _IDLE_POLLS:
            await anyio.sleep(_POLL_S)
            idle = 0 if _BUSY.search(await self._ask(self._server[0], "/metrics") or b"") else idle + 1

    async def _work(self, link: Link, welcome: Welcome, requests: MemoryObjectReceiveStream[Stage]) -> None:
        values = await fetching(self.address, lambda files: local_values(files, welcome, self.scratch, tensors=True))
        values["seed"] = self._seed
        settings = values["inference"] = values.get("inference", {}) | {"urls": [], "joined_only": False}
        settings["host"] = link.connection.local_address[0]
        if is_loopback(settings["host"]):  # on the orchestrator's host, it listens where the port does
            del settings["host"]
        config = load_config(values, self._overrides)
        process = await self._started(config)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch, config, process)
            start = Wait("the server to start", config.inference.start_timeout_s, "Raise inference.start_timeout_s.")
            while await self._ask(config, "/health") is None:
                start.check()
                await anyio.sleep(_POLL_S)
            link.put(Serving(config.inference.port, self._advertised))
            async for request in requests:
                link.put(await self._stage(config, request))

    async def _started(self, config: Config) -> ManagedProcess:
        if self._server and (self._server[0] != config or self._server[1].exit):
            await self._server[1].aclose()
            self._server = None
        if not self._server:
            (path := self.scratch / "config.json").write_text(config.as_json())
            variables = {config.inference.api_key_env: self.address.key, RESTARTS_VARIABLE: str(self._starts)}
            self._server = config, ManagedProcess(self.command(path), variables, on_output=output_to_terminal)
            self._starts += 1
        return self._server[1]

    async def _watch(self, config: Config, process: ManagedProcess) -> None:
        exit = await process.ended()
        self._restarts.limit = config.cluster.max_restarts
        if not exit.crashed or self._restarts.failed() is None:
            raise error_of(exit.code, f"the inference server {exit}")
        raise LinkError(f"the inference server {exit}")

    async def _stage(self, config: Config, request: Stage) -> Staged:
        if not request.version:
            return Staged(request.request, config.model.name)
        rebuild = partial(replica.rebuild, version=request.version, place=self.scratch / "weights")
        try:
            folder = await fetching(self.address, rebuild)
        except (LinkError, DamagedFileError) as error:
            logger.info("version {} did not arrive: {}", request.version, error)
            return Staged(request.request, failure=str(error), damaged=isinstance(error, DamagedFileError))
        self._restarts.progressed()
        return Staged(request.request, str(folder))

    async def _ask(self, config: Config, route: str) -> bytes | None:
        with anyio.move_on_after(config.inference.health_timeout_s), suppress(TransportError):
            async with Connections(self.address.key) as client:
                status, content = await client.request("GET", config.inference.own_url.removesuffix("/v1") + route)
            return content if status == 200 else None
        return None
