"""Members of a run as real processes, and a wire to put between them and its port."""

import os
import socket
import subprocess
import threading
import time
from contextlib import suppress

from inflight_common.host.network import free_port
from inflight_common.runtime.process import python_command
from testkit import ROOT
from testkit.processes import ending_with_us
from testkit.runs import Part, command


class Member(Part):
    """`kind` is "worker", "inference", or "sleeper" for a server that only sleeps. It has a `home` of its own."""

    def __init__(self, kind, url, key, home, *arguments, cwd=ROOT):
        self.port, self.temporary, self._output = free_port(), home / "tmp", home / "output.txt"
        self.temporary.mkdir(parents=True, exist_ok=True)
        words = {
            "worker": command("rl", "worker", "--join", url),
            "inference": command("inference", "--join", url, "--inference.port", self.port),
            "sleeper": python_command("testkit.sleeping_member", url, str(self.port)),
        }[kind]
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                [*words, *map(str, arguments)],
                stdout=output,
                stderr=output,
                cwd=cwd,
                env={**os.environ, "INFLIGHT_API_KEY": key, "TMPDIR": str(self.temporary)},
                preexec_fn=ending_with_us(),
                start_new_session=True,
            )


class Wire:
    """Passes connections on to a port. While it is cut it passes nothing and closes nothing, as a dead link does."""

    def __init__(self, port, bytes_per_s=float("inf")):
        self.bytes_per_s, self.cut_until = bytes_per_s, 0.0
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self, seconds):
        self.cut_until = time.monotonic() + seconds

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._listener.accept()[0]], daemon=True).start()

    def _connect(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._carry, args=[far, near], daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(16384):
                time.sleep(max(len(data) / self.bytes_per_s, self.cut_until - time.monotonic()))
                sink.sendall(data)
        time.sleep(max(0, self.cut_until - time.monotonic()))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
