"""Addresses on this host."""

import errno
import socket

from inflight_common.errors import ConfigError


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is in use. Stop what holds it, or choose another with --inference.port."
            ) from None
        raise ConfigError(f"can't listen on {host}:{port}: {error}. Check inference.host and inference.port.") from None


def check_port(host: str, port: int) -> None:
    listen(host, port).close()
