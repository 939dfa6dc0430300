"""Command-line agents, and other processes that must not outlive their rollout."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from orchestrator.worker.envs.interface import Policy

_KEPT_OUTPUT_BYTES = 4 * 2**20


@contextmanager
def tied_process(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process that is killed, with its process group, when the block ends or this process dies in any way.

    The group's leader is a shell that waits for our end of a pipe to close.
    """
    leader = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]
    with subprocess.Popen(leader, stdin=subprocess.PIPE, process_group=0) as guard:
        process = subprocess.Popen(argv, process_group=guard.pid, **options)
        try:
            yield process
        finally:
            process.kill()  # it may have left the group
            os.killpg(guard.pid, signal.SIGKILL)  # a fork of ours may hold the pipe open
            process.wait()


async def run_harness(
    policy: Policy,
    argv: Sequence[str | Path],
    *,
    cwd: str | Path | None = None,
    env: Mapping[str, str] | None = None,
    input: str = "",
) -> subprocess.CompletedProcess[str]:
    """Run a command, with no shell, with the rollout's endpoint in its environment. `env` adds more variables."""
    if isinstance(argv, str):
        raise TypeError(f'give the command as a list of words, such as ["my-agent", "--task", task], not {argv!r}')
    words = [str(word) for word in argv]
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    variables = {**os.environ, "no_proxy": direct, "NO_PROXY": direct, **(await policy.endpoint()).variables}
    # Files, because a child that it leaves behind would hold a pipe open.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        stdin.write(input.encode())
        stdin.seek(0)
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        with tied_process(words, cwd=cwd, env={**variables, **(env or {})}, **streams) as process:
            code = await asyncio.to_thread(process.wait)
        return subprocess.CompletedProcess(words, code, _tail(stdout), _tail(stderr))


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_OUTPUT_BYTES))
    return file.read().decode(errors="replace")
