"""OpenEnv's WebSocket protocol: each connection is a session, with an environment instance of its own."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from inflight_common.runtime.wakeup import Wakeup
from orchestrator.worker.envs.notices import warn_once
from orchestrator.worker.envs.remote.servers import FrameworkError

_MAX_MESSAGE_BYTES = 100 << 20
_CLOSE_TIMEOUT_S = 5
_FIRST_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 2.0


class InvalidActionError(Exception):
    """The policy's mistake, not the environment's."""


class _FullError(Exception):
    def __init__(self, limit: int) -> None:
        self.limit = limit


@dataclass(frozen=True, slots=True)
class StepResult:
    observation: dict[str, Any]
    reward: float | None
    done: bool


class Session:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def ask(self, kind: str, data: dict[str, Any]) -> StepResult:
        with suppress(ConnectionClosed):  # a server that turns us away says why, and closes at once
            await self._connection.send(json.dumps({"type": kind, "data": data}))
        reply = json.loads(await self._connection.recv())
        said = reply["data"]
        if reply["type"] != "error":
            return StepResult(said["observation"], said.get("reward"), bool(said.get("done")))
        if said.get("code") == "CAPACITY_REACHED":
            raise _FullError(said["max_sessions"])
        if said.get("code") == "VALIDATION_ERROR" and kind == "step" and _blames_action(said["errors"], data):
            raise InvalidActionError("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in said["errors"]))
        raise FrameworkError(f"OpenEnv's {kind} failed ({said.get('code')}): {said.get('errors') or said['message']}")

    async def close(self) -> None:
        """The server frees the session's place before it closes the connection."""
        try:
            with suppress(ConnectionClosed, TimeoutError):
                await self._connection.send('{"type": "close"}')
                await asyncio.wait_for(self._connection.wait_closed(), _CLOSE_TIMEOUT_S)
        finally:
            self._connection.transport.abort()


class Sessions:
    """Keeps within the server's limit, which it tells only when it refuses a connection."""

    def __init__(self, url: str) -> None:
        self._url = url.replace("http", "ws", 1) + "/ws"
        self._limit = math.inf
        self._open = 0
        self._freed = Wakeup()

    @asynccontextmanager
    async def reset(self, arguments: dict[str, Any]) -> AsyncIterator[tuple[Session, StepResult]]:
        """Waits for a place. The rollout's deadline ends the waiting."""
        backoff_s = _FIRST_BACKOFF_S
        while True:
            async with self._session() as session:
                try:
                    first = await session.ask("reset", arguments)
                except _FullError as full:
                    warn_once(f"its server's limit on sessions is {full.limit}, so other rollouts wait for a place")
                    self._limit = full.limit
                else:
                    yield session, first
                    return
            await asyncio.sleep(backoff_s)  # other clients may hold the places
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Session]:
        await self._freed.until(lambda: self._open < self._limit)
        self._open += 1
        try:
            # No pings: a server that is busy with a long step may not answer them.
            session = Session(
                await connect(self._url, max_size=_MAX_MESSAGE_BYTES, proxy=None, ping_interval=None, open_timeout=None)
            )
            try:
                yield session
            finally:
                await session.close()
        finally:
            self._open -= 1
            self._freed.notify()


def _blames_action(errors: list[dict[str, Any]], action: dict[str, Any]) -> bool:
    """The server reports an environment that builds a bad observation with the same code as a bad action."""

    def quotes_action(error: dict[str, Any]) -> bool:
        values: list[Any] = [action]
        for key in error["loc"]:
            with suppress(LookupError, TypeError):  # the path ends at a missing field, or names a member of a union
                values.append(values[-1][key])
        return "input" not in error or error["input"] in values

    return all(map(quotes_action, errors))
