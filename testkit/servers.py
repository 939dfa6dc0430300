"""Real server processes, of either backend, for tests and benchmarks."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx
import psutil

from inflight_common.host.network import free_port
from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait
from testkit import ROOT
from testkit.processes import ending_with_us

KEY = "key-of-the-tests"
MAX_SEQ_LEN = 256


@cache
def cpu_vllm():
    """The Python of a vLLM built for CPUs, installed first if it is missing."""
    command = [sys.executable, ROOT / "scripts" / "install_cpu_vllm.py"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def vllm_settings():
    """The keys that make a config run on a small real vLLM."""
    return {"inference.backend": "vllm", "inference.vllm.python": cpu_vllm(), "inference.kv_cache_gib": 0.125}


@dataclass
class Server:
    backend: str
    model: str  # the name that requests give
    port: int
    output: Path  # what the process printed
    process: subprocess.Popen
    key: str = KEY

    @property
    def root(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"{self.root}/v1"

    def wait_until_healthy(self, deadline_s=600):
        def healthy():
            if self.process.poll() is not None:
                raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.output.read_text()}")
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        with httpx.Client(base_url=self.root, trust_env=False) as client:
            Wait("the server", deadline_s, f"See {self.output}.").block_until(healthy, poll_s=0.1)

    def processes(self):
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def signal_all(self, number):
        """Signal every process of the server, as SIGSTOP and SIGCONT need."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self):
        """Kill the listed process, which has to take all the others along."""
        if self.process.poll() is None:
            self.signal_all(signal.SIGCONT)
            processes = self.processes()
            self.process.kill()
            self.process.wait()
            wait_until_gone(processes)


def wait_until_gone(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    Wait("the server's processes to end", 60, f"They were {processes}.").block_until(
        lambda: not any(map(runs, processes))
    )


def start_server(model, folder, backend="embedded", port=None, settings=None, key=KEY):
    """Start `inference` and return at once. `settings` maps dotted config keys to values."""
    port = port or free_port()
    values = {
        "output_dir": str(Path(folder) / "run"),
        "model.name": str(model),
        "model.max_seq_len": MAX_SEQ_LEN,
        "inference.port": port,
        "inference.cpu_threads": 1,
        **(vllm_settings() if backend == "vllm" else {"inference.backend": backend}),
        **(settings or {}),
    }
    config, output = Path(folder) / f"server-{port}.toml", Path(folder) / f"server-{port}.out"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items() if value is not None))
    with output.open("ab") as file:
        process = subprocess.Popen(
            python_command("inference", str(config)),
            env={**os.environ, "INFLIGHT_API_KEY": key},
            preexec_fn=ending_with_us(),
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    return Server(backend, str(model), port, output, process, key)


@contextmanager
def running_server(model, folder, backend="embedded", **options):
    """A healthy server, stopped when the block ends."""
    server = start_server(model, folder, backend, **options)
    try:
        server.wait_until_healthy()
        yield server
    finally:
        server.stop()
