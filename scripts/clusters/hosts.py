"""Hosts made of namespaces: each has its own name and network stack, and all share the file system.

Everything happens inside new network, mount and process namespaces. No packet can leave them, and when their first
process ends, however it ends, the kernel removes every host, mount and process.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from inflight_common.runtime.process import run_main

_SCRATCH_VARIABLE = "INFLIGHT_CLUSTER_SCRATCH"
_SUBNET = "10.77.0"
_BRIDGE = "switch"
HEAD = "head"  # the host that the script itself runs on


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    def start(
        self, command: Sequence[str], output: Path, variables: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        enter = ["ip", "netns", "exec", self.name, "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
        with output.open("ab") as file:
            return subprocess.Popen(
                [*enter, self.name, *command], stdout=file, stderr=file, env={**os.environ, **(variables or {})}
            )

    def slow_down(self, mbit_per_s: float) -> None:
        """Both ways."""
        shaping = ["root", "tbf", "rate", f"{mbit_per_s}mbit", "burst", "16kb", "latency", "200ms"]
        run("tc", "qdisc", "add", "dev", f"to-{self.name}", *shaping)
        run("tc", "-netns", self.name, "qdisc", "add", "dev", "eth0", *shaping)

    def connect(self, connected: bool) -> None:
        """At the switch, so that the host itself sees nothing but silence."""
        run("ip", "link", "set", f"to-{self.name}", *(["master", _BRIDGE] if connected else ["nomaster"]))

    def bytes_sent(self) -> int:
        """Over its link to the other hosts."""
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return int(run("ip", "netns", "exec", self.name, "cat", counter))


def run(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout


def run_isolated(main: Callable[[Path], None], programs: Mapping[str, str]) -> NoReturn:
    """Call `main(scratch folder)` in the new namespaces. `programs` gives the Debian package of each that it needs."""
    if _SCRATCH_VARIABLE in os.environ:
        run_main("script", lambda: main(Path(os.environ[_SCRATCH_VARIABLE])))
    if os.geteuid() != 0:
        sys.exit("Making namespaces needs root. Run this with sudo.")
    if missing := sorted(
        {package for name, package in {"ip": "iproute2", **programs}.items() if not shutil.which(name)}
    ):
        sys.exit(f"First run: apt-get install --no-install-recommends {' '.join(missing)}")
    scratch = tempfile.mkdtemp(prefix="inflight-cluster-")
    unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = subprocess.call([*unshare, *sys.orig_argv], env={**os.environ, _SCRATCH_VARIABLE: scratch})
    except KeyboardInterrupt:  # `call` has killed the child
        code = 130
    if code in (0, 130):
        shutil.rmtree(scratch, ignore_errors=True)
    else:
        print(f"The logs are in {scratch}", file=sys.stderr)
    sys.exit(code)


def make_hosts(names: Sequence[str], scratch: Path) -> list[Host]:
    """Join new hosts and this one by a bridge. Call it under `run_isolated` only."""
    assert os.getpid() == 1, "this would change the machine's own network and mounts"
    hosts = [Host(name, f"{_SUBNET}.{number}") for number, name in enumerate(names, start=2)]
    entries = ["127.0.0.1 localhost", f"{_SUBNET}.1 {HEAD}", *(f"{host.address} {host.name}" for host in hosts)]
    (scratch / "hosts").write_text("\n".join(entries) + "\n")
    run("mount", "--bind", str(scratch / "hosts"), "/etc/hosts")
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    run("hostname", HEAD)
    run("ip", "link", "add", _BRIDGE, "type", "bridge")
    _bring_up(["ip"], _BRIDGE, f"{_SUBNET}.1")
    for host in hosts:
        run("ip", "netns", "add", host.name)
        run("ip", "link", "add", f"to-{host.name}", "type", "veth", "peer", "name", "eth0", "netns", host.name)
        run("ip", "link", "set", f"to-{host.name}", "master", _BRIDGE, "up")
        _bring_up(["ip", "-netns", host.name], "eth0", host.address)
    return hosts


def _bring_up(ip: Sequence[str], device: str, address: str) -> None:
    run(*ip, "address", "add", f"{address}/24", "dev", device)
    run(*ip, "link", "set", device, "up")
    run(*ip, "link", "set", "lo", "up")
