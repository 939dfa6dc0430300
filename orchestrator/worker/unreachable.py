"""Tells the errors by which a service that an environment depends on is down from those of its own code."""

import errno
import re
import socket

from inflight_common.errors import causes

# By name, since a worker has only the clients that its environment brought. None derives from `ConnectionError`.
_CLIENTS_ERRORS = {
    "APIConnectionError",  # openai, anthropic and litellm
    "NetworkError",  # httpx
    "RemoteProtocolError",
    "TimeoutException",
    "ConnectionError",  # requests and redis
    "Timeout",
    "ClientConnectionError",  # aiohttp
    "ConnectionClosed",  # websockets
    "InvalidMessage",
}
# verifiers passes on only the text of an error that happened in an episode, or on its server.
_CLIENTS_ERRORS_IN_TEXT = re.compile(
    r"\b(APIConnection|APITimeout|RateLimit|InternalServer|Connect|ConnectionRefused|ClientConnector)Error\b"
)
_NO_ROUTE = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ETIMEDOUT}
_TRY_LATER = {408, 429, *range(500, 600)}


def is_unreachable(error: BaseException) -> bool:
    return any(map(_says_so, causes(error)))


def _says_so(error: BaseException) -> bool:
    if isinstance(error, socket.gaierror) or (isinstance(error, OSError) and error.errno in _NO_ROUTE):
        return True
    if isinstance(error, BrokenPipeError):  # far more often of a child process than of a server
        return False
    if type(error).__name__ == "FrameworkError" and _CLIENTS_ERRORS_IN_TEXT.search(str(error)):
        return True
    holders = (error, getattr(error, "response", None))
    statuses = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
    return any(kind.__name__ in _CLIENTS_ERRORS for kind in type(error).__mro__) or any(
        isinstance(status, int) and status in _TRY_LATER for status in statuses
    )
