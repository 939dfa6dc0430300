"""A preloader's process: `python -m inflight_common.runtime.forking SOCKET MODULES`. It imports, and then forks.

It says `READY` on the socket, or else why it can't fork. Each request is another socket. The fork for it answers with
its pid, and gets a reaper's command line, variables and descriptors. It forks again, and becomes that reaper. So the
child has the same parent, and ends in the same ways, as one that was started anew.
"""

import fcntl
import gc
import importlib
import io
import json
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from inflight_common.runtime import reaper

READY = "ready"

_MOST_DESCRIPTORS = 64
# What importing seeds from the system, and so would be alike in every fork. Python sees to `random` itself.
_SEEDERS = {
    "numpy.random": "seed",
    "torch": "default_generator.seed",
    "datasets.fingerprint": "fingerprint_rng.seed",  # names the cache files of what it can't hash
    "sympy.core.random": "seed",
}
_WAIT_FOR_ALL = "import os\ntry: os.wait()\nexcept ChildProcessError: pass"  # with SIGCHLD ignored, it waits for all


def main() -> None:
    requests = socket.socket(fileno=int(sys.argv[1]))
    if obstacle := _import(sys.argv[2].split(",")):
        requests.sendall(obstacle.encode(errors="replace"))
        os._exit(0)
    command = _become_child(_serve(requests))
    _reopen_streams()
    for module, seed in _SEEDERS.items():
        if module in sys.modules:
            attrgetter(seed)(sys.modules[module])()
    _show_as(command)
    module, *arguments = command[command.index("-m") + 1 :]
    sys.orig_argv, sys.argv[1:] = command, arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _import(modules: list[str]) -> str | None:
    """Returns what would make a fork differ from a new process, if anything would."""
    descriptors = _descriptors()
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception as error:  # each child will meet it again, and knows how to tell the user
        return f"importing raised {type(error).__name__}"
    gc.freeze()  # or a collection would write to every page, and each child would need its own copy
    gc.enable()
    sys.stdout.flush()
    sys.stderr.flush()
    if threading.active_count() > 1:
        return "importing started a thread"
    if _descriptors() != descriptors:
        return "importing left a file open"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():  # even where nvidia-smi finds no GPU
        return "CUDA does not survive a fork"
    return None


def _serve(requests: socket.socket) -> socket.socket:
    """Returns in each fork, with its request. This process stays until they have all ended, as their parent."""
    # Its own reaper would take its end for theirs, so it has to be the last to go.
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    with suppress(OSError), requests:
        requests.sendall(READY.encode())
        while received := socket.recv_fds(requests, 1, 1)[1]:
            if not os.fork():
                for number, handler in handlers.items():
                    signal.signal(number, handler or signal.SIG_DFL)
                return socket.socket(fileno=received[0])
            os.close(received[0])
    return os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT_FOR_ALL])  # to free the memory


def _become_child(request: socket.socket) -> list[str]:
    """Returns its command, in the child of a new reaper."""
    os.setsid()
    try:
        with request, request.makefile("rb") as stream:
            request.sendall(str(os.getpid()).encode())
            received = socket.recv_fds(request, 1, _MOST_DESCRIPTORS)[1]
            words, variables, numbers = json.load(stream)
    except (OSError, ValueError):  # the owner has given up, or died
        os._exit(0)
    _keep_only(dict(zip(numbers, received, strict=True)))
    os.environ.update(variables)
    channel, _grace_s, _scratch, *command = words[words.index(reaper.__file__) + 1 :]
    failures, failing = os.pipe()
    os.environ[reaper.FAILURE_VARIABLE] = f"{os.getpid()} {failing}"
    reaper.adopt_orphans()
    if pid := os.fork():
        os.environ[reaper.FORKED_VARIABLE] = f"{pid} {failures}"
        os.set_inheritable(failures, True)
        os.execv(words[0], words)
    os.setsid()
    reaper.signal_on_parents_death(signal.SIGKILL)
    os.close(failures)
    os.close(int(channel))
    return list(command)


def _keep_only(wanted: dict[int, int]) -> None:
    """Gives each descriptor the number that it is listed under, and closes all others."""
    above = {number: fcntl.fcntl(each, fcntl.F_DUPFD, max(wanted) + 1) for number, each in wanted.items()}
    for number, each in above.items():
        os.dup2(each, number)
    for number in _descriptors() - wanted.keys():
        with suppress(OSError):  # the listing's own
            os.close(number)


def _reopen_streams() -> None:
    """Python's own remember whether the preloader's were files, pipes or terminals."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        buffering = 0 if number and old.write_through else -1
        file = os.fdopen(number, "wb" if number else "rb", buffering, closefd=False)
        by_line = not old.write_through and (number == 2 or file.isatty())
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _descriptors() -> set[int]:
    return {int(path.name) for path in Path("/proc/self/fd").iterdir()}


def _show_as(command: list[str]) -> None:
    """To `ps`, which reads the memory where the arguments began. The owner has padded them, to make room."""
    with suppress(OSError, ValueError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
        memory.seek(start)
        memory.write(b"\0".join(map(os.fsencode, command))[: end - start - 1].ljust(end - start, b"\0"))


if __name__ == "__main__":
    main()
