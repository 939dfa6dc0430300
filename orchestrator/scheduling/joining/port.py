"""The port itself: it asks for the key, and gives each connection a task."""

import hmac
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import Self, cast

import anyio
from anyio.abc import TaskGroup
from loguru import logger
from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from contracts.config import Config
from contracts.config.orchestrator import TlsConfig, host_and_port
from contracts.joining import link
from contracts.joining.link import DismissalError, Link, LinkError, dismissal_in
from contracts.joining.messages import FILES_PATH, KEY_VARIABLE, RELEASE_HEADER, Dismissed, Role, Welcome, release
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, leaf_errors
from inflight_common.runtime.wakeup import Wakeup
from inflight_common.secrets import MOVED_PREFIX
from orchestrator.scheduling.joining.shelves import Shelves
from orchestrator.scheduling.joining.visit import Visit

MOST_CONNECTIONS = 4096

Attendants = Mapping[Role, Callable[[Visit], Awaitable[None]]]


class Port:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._authorization, self._release = f"Bearer {folder.key(config)}".encode(), release()
        self._shelves = Shelves(config.model, folder.weights)
        self._attendants: Attendants = {}
        self._admitting = Wakeup()
        self._links: set[Link] = set()
        self._connections = 0

    def admit(self, attendants: Attendants) -> None:
        """Until this is called, as during a warm-up, members wait on their links."""
        self._attendants = attendants
        self._admitting.notify()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        """A block that ends well ends the members too. After any other end, they wait for the next orchestrator."""
        settings = self._config.orchestrator
        tls = _tls_context(settings.tls) if settings.tls else None
        with _listen(*host_and_port(settings.listen or "")) as listener:
            async with anyio.create_task_group() as tasks:
                handler = partial(self._hand_over, tasks)
                server = await serve(handler, sock=listener, ssl=tls, process_request=self._check, **link.OPTIONS)
                logger.info("servers and workers can join at http{}://{}", "s" * bool(tls), settings.listen)
                try:
                    yield self
                finally:
                    server.close(close_connections=False)
                for each in self._links:
                    each.put(Dismissed("the run has finished"))
                tasks.cancel_scope.cancel()

    def _check(self, connection: ServerConnection, request: Request) -> Response | None:
        given = ", ".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if not hmac.compare_digest(given, self._authorization):
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"that is not the run's key. Check {KEY_VARIABLE}.\n")
        if request.path not in (FILES_PATH, "/server", "/worker"):
            return connection.respond(HTTPStatus.NOT_FOUND, "this port is for `inference` and `rl worker` to join.\n")
        if request.headers.get_all(RELEASE_HEADER) != [self._release]:
            advice = "its code of inflight-rl differs from this host's. Install the same commit on both.\n"
            return connection.respond(HTTPStatus.CONFLICT, advice)
        if self._connections >= MOST_CONNECTIONS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "it has too many connections.\n")
        return None

    async def _hand_over(self, tasks: TaskGroup, connection: ServerConnection) -> None:
        """To a task of ours, since the library would only log an error that should end the run."""
        ended = anyio.Event()

        async def attend() -> None:
            self._connections += 1
            try:
                assert connection.request
                if (path := connection.request.path) == FILES_PATH:
                    await self._shelves.answer(connection)
                elif connection.remote_address:  # or it has hung up already
                    await self._attend(cast(Role, path[1:]), Link(connection, self._config.cluster.link_timeout_s))
            finally:
                self._connections -= 1
                connection.transport.abort()
                ended.set()

        tasks.start_soon(attend)
        await ended.wait()

    async def _attend(self, role: Role, link: Link) -> None:
        visit = Visit(link, role, self._folder.logs)
        self._links.add(link)
        try:
            async with link.sending():
                await self._admitting.until(lambda: self._attendants)
                moved = {name: value for name, value in os.environ.items() if name.startswith(MOVED_PREFIX)}
                link.put(
                    Welcome(self._config.as_json().encode(), self._folder.lineage, moved if role == "worker" else {})
                )
                try:
                    await self._attendants[role](visit)
                except* DismissalError as errors:
                    dismissal = dismissal_in(errors)
                    link.put(dismissal)
                    level, verb = ("WARNING", "is refused:") if dismissal.refused else ("INFO", "has left, since")
                    logger.log(level, "{} {} {}", visit.name, verb, dismissal.reason)
        except* LinkError as errors:
            if visit.is_leaving:
                logger.info("{} has left", visit.name)
            else:
                logger.warning("{} is lost: {}", visit.name, leaf_errors(errors)[0])
        finally:
            self._links.remove(link)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(
            f"orchestrator.listen: can't listen on {host}:{port}: {error.strerror}. Choose a free port of this host."
        ) from None


def _tls_context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate_file, tls.key_file, password=bytes)  # or OpenSSL would ask the terminal
    except OSError as error:
        raise ConfigError(
            f"orchestrator.tls: can't use {tls.certificate_file} with {tls.key_file}: {error.strerror}. "
            "Give a certificate and its key as PEM files, with no password."
        ) from None
    return context
