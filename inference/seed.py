"""The seed of a server's own random numbers, which it draws for requests that bring no seed."""

import socket
import zlib

from contracts.config import Config
from inflight_common.runtime.process import supervision


def server_seed(config: Config) -> int:
    """Servers with one seed would draw the same numbers, and a group's rollouts could come out alike."""
    _, restarts = supervision()
    server = f"{config.seed} {socket.gethostname()} {config.inference.host} {config.inference.port} {restarts}"
    return zlib.crc32(server.encode()) >> 1
