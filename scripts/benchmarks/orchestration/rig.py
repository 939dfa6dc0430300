"""Starts the servers, the orchestrator and the peer, and turns what they note into measures."""

import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx

from contracts.store.folder import RunFolder
from inflight_common.runtime.process import python_command
from scripts.benchmarks.orchestration.server import PROMPT_TOKENS
from scripts.benchmarks.peers import peer_python
from testkit.processes import ending_with_us
from testkit.runs import write_config
from testkit.sleeping_trainer import sleeping_trainer

GROUP_SIZE = 16
REPEATS = int(os.environ.get("BENCHMARK_REPEATS", "3"))
_PACKAGE = "scripts.benchmarks.orchestration"


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]


def median_ms(seconds: Sequence[float]) -> float:
    return round(1000 * statistics.median(seconds), 3)


@dataclass(frozen=True)
class Measured:
    """One run."""

    slots: int
    rollouts: int
    orchestrator_cpu_s: float
    workers_cpu_s: float
    lags_s: list[float]  # of the orchestrator's loop
    own_lags_s: list[float]  # the most of each that its own work explains; for the rest it had no core, or was blocked
    grown_bytes: int  # of all its processes, at the peak, since the environments loaded
    came: list[float]  # when each call reached a server
    went: list[float]

    @property
    def cpu_s(self) -> float:
        """Per rollout."""
        return (self.orchestrator_cpu_s + self.workers_cpu_s) / self.rollouts

    @property
    def refills_s(self) -> list[float]:
        """From a reply until the next call reaches a server: the k-th reply frees the slot of call `slots` + k."""
        filled = self.came[self.slots - 1]
        return [came - went for went, came in zip(self.went, self.came[self.slots :], strict=False) if went > filled]

    @property
    def fullness(self) -> float:
        """The share of slots with a call on a server, from when each has had one until the last call starts."""
        start, end = self.came[self.slots - 1], self.came[-1]
        held_s = sum(end - max(came, start) for came in self.came)
        held_s -= sum(end - max(went, start) for went in self.went if went < end)
        return held_s / (end - start) / self.slots


class _Process:
    """Answers each JSON line with another."""

    def __init__(self, command: Sequence[str | Path], log: Path, stack: ExitStack) -> None:
        self._log = log
        with log.open("wb") as errors:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self._process = subprocess.Popen(command, preexec_fn=ending_with_us(), start_new_session=True, **pipes)
        stack.enter_context(self._process)
        stack.callback(self._process.terminate)

    def read(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._log.stem} stopped:\n{self._log.read_text()[-4000:]}")
        return json.loads(line)

    def ask(self, question: object) -> Any:
        os.write(self._process.stdin.fileno(), json.dumps(question).encode() + b"\n")
        return self.read()


class Rig:
    def __init__(self, stack: ExitStack, envs: int, servers: int, tokens: int, batch_size: int) -> None:
        self._stack, self._tokens, self._batch_size, self._steps = stack, tokens, batch_size, 0
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        serving = self._start("server", python_command(f"{_PACKAGE}.server", str(servers), str(tokens)))
        self._urls = [f"http://127.0.0.1:{port}/v1" for port in serving.read()]
        (model := self._scratch / "model").mkdir()
        (model / "config.json").write_text("{}")
        orchestrator = {
            "batch_size": batch_size,
            "rollouts_per_example": GROUP_SIZE,
            "max_staleness": 32,  # never the limit
            "sampling": {"max_tokens": tokens},
            "env": [{"id": f"{_PACKAGE}.environment", "name": f"env{number}"} for number in range(envs)],
        }
        keys = {"model": {"max_seq_len": PROMPT_TOKENS + tokens}, "inference": {"urls": self._urls}}
        config = write_config(self._scratch, model, orchestrator=orchestrator, **keys)
        self.folder: RunFolder = stack.enter_context(sleeping_trainer(config, poll_s=0.02))
        self._host = self._start("orchestrator", python_command(f"{_PACKAGE}.host", str(config)))
        self._peer: _Process | None = None

    def ours(self, slots: int, rollouts: int, sleep_s: float, *overrides: str, gauged: bool = True) -> Measured:
        """Lags and memory are measured only if it is `gauged`."""
        self._next_round(sleep_s)
        self._steps += rollouts // self._batch_size
        words = ["--max_steps", str(self._steps), "--orchestrator.max_inflight_rollouts", str(slots), *overrides]
        costs = self._host.ask([gauged, words])
        times = self._next_round(0)
        if len(times["came"]) != rollouts:
            raise RuntimeError(f"{rollouts} rollouts made {len(times['came'])} calls, so some failed")
        return Measured(slots, rollouts, **costs, **times)

    def peer_cpu_s(self, slots: int, rollouts: int, sleep_s: float, transport: str) -> float:
        """Per rollout."""
        if self._peer is None:
            pins = [f"{name}=={version(name.partition('[')[0])}" for name in ("verifiers", "openai[aiohttp]", "uvloop")]
            self._peer = self._start("peer", [peer_python("verifiers", *pins), Path(__file__).with_name("peer.py")])
        self._next_round(sleep_s)
        settings = {"transport": transport, "url": self._urls[0], "size": GROUP_SIZE, "tokens": self._tokens}
        return self._peer.ask({"slots": slots, "rollouts": rollouts, **settings}) / rollouts

    def _start(self, name: str, command: Sequence[str | Path]) -> _Process:
        return _Process(command, self._scratch / f"{name}.log", self._stack)

    def _next_round(self, sleep_s: float) -> dict[str, list[float]]:
        url = self._urls[0].removesuffix("/v1") + "/round"
        return httpx.post(url, content=str(sleep_s), trust_env=False, timeout=60).json()


@contextmanager
def rig(envs: int = 1, servers: int = 1, tokens: int = 512, batch_size: int = 512) -> Iterator[Rig]:
    with ExitStack() as stack:
        yield Rig(stack, envs, servers, tokens, batch_size)
