"""How nodes that were all given the same command find each other, and their numbers."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from contracts.config import Config
from inflight_common.errors import ConfigError, CrashError, RunError
from inflight_common.runtime.waiting import Wait

_CONNECT_TIMEOUT_S = 5


@dataclass(frozen=True)
class Rendezvous:
    config: Config
    node: int
    ip: str
    port: int
    store: TCPStore  # the ranks share its server

    def variables(self) -> list[dict[str, str]]:
        """What torchrun would tell each of this node's ranks."""
        ranks = self.config.trainer.ranks
        shared = {
            "WORLD_SIZE": str(self.config.trainer.nodes * ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "MASTER_ADDR": self.ip,
            "MASTER_PORT": str(self.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        return [{"RANK": str(self.node * ranks + each), "LOCAL_RANK": str(each), **shared} for each in range(ranks)]

    def wait_for_all(self) -> None:
        nodes, address = self.config.trainer.nodes, self.config.trainer.rendezvous
        wait = _wait(self.config, f"all {nodes} trainer nodes to join {address}")
        try:
            wait.block_until(lambda: self.store.add("joined", 0) + 1 >= nodes, poll_s=0.1)
        except DistError:
            raise CrashError(f"lost the trainer node at {address}. See its log.") from None


def join_rendezvous(config: Config) -> Rendezvous:
    """The node that can listen on the address is number 0. The others are numbered as they arrive."""
    host, port = config.trainer.rendezvous_address
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        ip = str(address[0])
        _choose_interface(family, ip)
    except OSError as error:
        raise ConfigError(
            f"trainer.rendezvous: can't reach {host} ({error}). Give one of the nodes' address."
        ) from None
    try:
        # Debian resolves a host's own name to 127.0.1.1, where no other node could call.
        listener = socket.create_server(("" if ip == "127.0.1.1" else ip, port), family=family, backlog=1024)
    except OSError as error:
        if config.trainer.nodes == 1:
            raise ConfigError(f"can't listen on {host}:{port}: {error}. Remove trainer.rendezvous.") from None
        _wait(config, f"the trainer node at {host}:{port}").block_until(lambda: _answers(ip, port), poll_s=0.2)
        try:
            store = TCPStore(ip, port, timeout=timedelta(seconds=60))
            node = store.add("joined", 1)
        except DistError:
            raise RunError(
                f"what listens on {host}:{port} is no trainer. Give trainer.rendezvous a free port."
            ) from None
        if node >= config.trainer.nodes:
            raise ConfigError(f"{host}:{port} has all its nodes. Raise trainer.nodes, or stop them first.") from None
    else:
        node, port = 0, listener.getsockname()[1]
        store = TCPStore(
            ip, port, is_master=True, multi_tenant=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    return Rendezvous(config, node, ip, port, store)


def _wait(config: Config, what: str) -> Wait:
    return Wait(what, config.stall_timeout_s, "Start `trainer` on each node, and check trainer.rendezvous.")


def _answers(ip: str, port: int) -> bool:
    try:
        socket.create_connection((ip, port), _CONNECT_TIMEOUT_S).close()
    except OSError:
        return False
    return True


def _choose_interface(family: int, ip: str) -> None:
    """Have gloo use the interface that leads to `ip`. Its own guess goes by the host's name."""
    if ip == "127.0.1.1":
        outward = (each for each in _interfaces(family) if not each[1].startswith("127."))
        name = next((name for name, _ in outward), None)
    else:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((ip, 1))  # picks a route, and sends nothing
            name = next((name for name, own in _interfaces(family) if own == probe.getsockname()[0]), None)
    if name:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _interfaces(family: int) -> list[tuple[str, str]]:
    return [
        (name, each.address) for name, all_ in psutil.net_if_addrs().items() for each in all_ if each.family == family
    ]
