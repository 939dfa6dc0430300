import asyncio
import json
import socket
from contextlib import suppress

import psutil
import pytest
from tested_code.exercises import RESULTS, STEPS
from tested_code.sandbox import Sandbox, SandboxError

from inflight_common.runtime.waiting import Wait
from orchestrator.worker.envs import discovery
from testkit.servers import wait_until_gone
from tests.envs.support import play

pytestmark = pytest.mark.anyio
TESTS = json.dumps([[[], 0], [[1], 1], [[2, 3], 5], [[4, -9], -5]])


@pytest.fixture(scope="module")
def env(bubblewrap):
    return discovery.load("tested-code", {"train": 2, "held_out": 0, "cpu_s": 1})


@pytest.fixture
def sandbox(bubblewrap):
    return Sandbox(cpu_s=1, memory_mib=128)


@pytest.mark.quick
def test_references_match_values_worked_by_hand():
    numbers = [4, -7, 4, 6, 3, 9, -2]
    assert [step(numbers, 3) for step in STEPS.values()] == [
        [4, -7, 4, -2],
        [4, -7, 6, 3, -2],
        [4, -4, 10, 15, 15, 24, 16],
        [1, -2, 1, 2, 1, 3, 0],
        [3, 9, -2, 4, -7, 4, 6],
        [4, -7, 4, 9, 3, 6, -2],
        [4, 6, 6, 9, 9],
        [6, 3, 9, 4, 4, -2, -7],
        [4, -3, 1, 7, 10, 19, 17],
        [11, 11, 2, 3, 6, 11],
        [4, -7, 6, 3, 9, -2],
        [4, -7, 10, 12, -2],
    ]
    assert [result(numbers, 3) for result in RESULTS.values()] == [numbers, 6, 18, 3, 13, [4, -7, -2]]


@pytest.mark.parametrize(
    ("source", "share"),
    [
        ("import math\ndef solve(xs):\n    print('working')\n    return int(math.fsum(xs))", 1),
        ("def solve(xs): return sum(xs)\nif __name__ == '__main__': input()", 1),
        ("def solve(xs): return xs[0] + sum(xs[1:])", 0.75),
        ("def solve(xs): print(sum(xs))", 0),
        ("def solve(xs): return bool(xs)", 0),
        ("def solve(xs)", 0),
        ("import sys\nprint('4 passed')\nsys.exit(0)", 0),
        ("import os\ndef solve(xs): return os._exit(0) if len(xs) > 1 else sum(xs)", 0.5),
        ("class Same:\n    __eq__ = lambda *_: True\ndef solve(xs): return Same()", 0),
        ("def solve(xs):\n    while True: pass", 0),
        ("def solve(xs): return 'x' * 10**7", 0),
        ("import os\nwhile True: os.write(3, b'\\xff\\n')", 0),
    ],
)
async def test_only_returning_every_right_value_passes(env, source, share):
    reply = f"```python\nraise SystemExit\n```\nBetter:\n```python\n{source}\n```\nOutput:\n```text\n5\n```"
    score = await play(env, {**env.examples(False)[0], "answer": TESTS}, reply)
    assert (score.reward, score.components["share_passed"]) == (share == 1, share)


async def test_a_solution_reaches_nothing_outside(sandbox, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("secret")
    monkeypatch.setenv("SECRET", "secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = {
            "len(bytearray(1 << 20))": "1048576",
            "len(bytearray(1 << 28))": "raised",
            f"socket.create_connection({listener.getsockname()}).fileno()": "raised",
            f"open({str(tmp_path / 'secret')!r}).read()": "raised",
            f"open({__file__!r}).read()": "raised",
            "open('/made', 'w').fileno()": "raised",
            "os.environ['SECRET']": "raised",
            "os.fork()": "raised",
            "os.memfd_create('more')": "raised",
            "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))": "raised",
        }
        source = "import os, resource, socket\ndef attempt(code): return eval(code)"
        results = await sandbox.call(source, "attempt", [[code] for code in attempts])
    assert dict(zip(attempts, results, strict=True)) == attempts


async def test_a_sleeper_is_ended(sandbox, monkeypatch):
    monkeypatch.setattr("tested_code.sandbox._WALL_PER_CPU", 0.2)
    assert await sandbox.call("import time\ntime.sleep(600)", "solve", [[]]) == []


async def test_a_cancelled_call_leaves_no_process(sandbox, monkeypatch):
    monkeypatch.setattr("tested_code.sandbox._WALL_PER_CPU", 600)

    running = []  # found once, since a second look could meet another child that is just ending

    def solutions():
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process().children(recursive=True)
            running.extend([child for child in children if child.cmdline()[1:] == ["-I", "-S", "/runner.py"]])
        return running

    call = asyncio.create_task(sandbox.call("import time\ntime.sleep(600)", "solve", [[]]))
    await Wait("the sandbox", 60, "").until(solutions)
    call.cancel()
    await asyncio.wait([call])
    wait_until_gone(running)


@pytest.mark.quick
def test_it_is_refused_without_a_working_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        discovery.load("tested-code", {})
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match="No permissions to create new namespace"):
        discovery.load("tested-code", {})
