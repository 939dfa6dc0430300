"""Runs untrusted Python under bubblewrap: one process, with no network, nothing to write to, and capped resources."""

import asyncio
import errno
import json
import os
import platform
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_START_TIMEOUT_S = 60
_WALL_PER_CPU = 5  # the limit on CPU time decides; this one ends a solution that sleeps
_STARTED = b"started\n"

# By machine: the kernel's audit number, and the system calls that would get around a limit on one process's memory
# (clone, clone3, fork, vfork, shmget, msgget, semget, memfd_create, io_uring_setup) or open a socket.
_REFUSED_CALLS = {
    "x86_64": (0xC000003E, [56, 435, 57, 58, 29, 68, 64, 319, 425, 41, 53]),
    "aarch64": (0xC00000B7, [220, 435, 194, 186, 190, 279, 425, 198, 199]),
}


class SandboxError(RuntimeError):
    """The sandbox itself failed, which says nothing about the solution."""


class Sandbox:
    def __init__(self, cpu_s: int, memory_mib: int) -> None:
        """Tries the sandbox out, and refuses if there is none."""
        bwrap = shutil.which("bwrap")
        if bwrap is None or sys.platform != "linux" or platform.machine() not in _REFUSED_CALLS:
            raise SandboxError(
                "a model's code only runs in a sandbox, which needs bubblewrap on Linux (x86-64 or Arm64). "
                "Install it, as with: apt-get install bubblewrap"
            )
        self._bwrap = bwrap
        self._limits = {"cpu_s": cpu_s, "memory_mib": memory_mib}
        self._places = asyncio.Semaphore(len(os.sched_getaffinity(0)))
        with self._launch() as (command, options):
            job = self._job("def double(n): return 2 * n", "double", [[21]])
            trial = subprocess.run(command, input=job, timeout=_START_TIMEOUT_S, check=False, **options)
        if trial.stdout != _STARTED + b"42\n":
            raise SandboxError(
                f"bubblewrap can't run Python here: {trial.stdout.decode(errors='replace').strip()!r}. "
                "It needs unprivileged user namespaces, which some containers and hosts turn off"
            )

    async def call(self, source: str, function: str, inputs: Sequence[Sequence[Any]]) -> list[str]:
        """Each call's result as JSON text. The list stops short where the solution ended, or ran into a limit."""
        async with self._places:
            with self._launch() as (command, options):
                process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, **options)
            try:
                return await self._converse(process, self._job(source, function, inputs), len(inputs))
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.communicate()

    async def _converse(self, process: asyncio.subprocess.Process, job: bytes, calls: int) -> list[str]:
        assert process.stdin is not None
        assert process.stdout is not None
        process.stdin.write(job)
        process.stdin.close()
        async with asyncio.timeout(_START_TIMEOUT_S):  # `wait_for` swallows a cancel that comes as the line does
            first = await process.stdout.readline()
        if first != _STARTED:
            raise SandboxError(f"the sandbox did not start: {first.decode(errors='replace').strip()!r}")
        results: list[str] = []
        with suppress(TimeoutError, ValueError):  # the second is a line of over 64 KiB
            async with asyncio.timeout(self._limits["cpu_s"] * _WALL_PER_CPU):
                while len(results) < calls and (line := await process.stdout.readline()):
                    results.append(line.decode().removesuffix("\n"))
        return results

    def _job(self, source: str, function: str, inputs: Sequence[Sequence[Any]]) -> bytes:
        return json.dumps({"source": source, "function": function, "inputs": inputs, **self._limits}).encode()

    @contextmanager
    def _launch(self) -> Iterator[tuple[list[str], dict[str, Any]]]:
        """The command, and the options to start it with."""
        home = Path(sys.base_prefix).resolve()
        python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
        visible = ["/usr", "/lib", "/lib64", home / "lib", home / "lib64", python]
        rules, writer = os.pipe()
        os.write(writer, _system_call_filter())
        os.close(writer)
        command = [
            self._bwrap,
            *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session"),
            *(word for path in visible for word in ("--ro-bind-try", str(path), str(path))),
            *("--ro-bind", str(Path(__file__).with_name("runner.py")), "/runner.py", "--remount-ro", "/"),
            # With no /proc, the loader can't tell where a relocatable Python keeps its libraries.
            *("--setenv", "LD_ORIGIN_PATH", str(python.parent), "--setenv", "LD_LIBRARY_PATH", str(home / "lib")),
            *("--chdir", "/", "--seccomp", str(rules), str(python), "-I", "-S", "/runner.py"),
        ]
        try:
            yield command, {"pass_fds": [rules], "env": {}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        finally:
            os.close(rules)


def _system_call_filter() -> bytes:
    """A seccomp program in classic BPF. A jump counts the instructions that it skips."""
    load, jump_if_equal, jump_if_at_least, finish = 0x20, 0x15, 0x35, 0x06
    architecture, refused = _REFUSED_CALLS[platform.machine()]
    program = [
        (load, 0, 0, 4),
        (jump_if_equal, 0, len(refused) + 3, architecture),
        (load, 0, 0, 0),
        (jump_if_at_least, len(refused) + 1, 0, 0x40000000),  # the x32 calling convention
        *((jump_if_equal, len(refused) - index, 0, number) for index, number in enumerate(refused)),
        (finish, 0, 0, 0x7FFF0000),  # allow
        (finish, 0, 0, 0x00050000 | errno.EPERM),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
