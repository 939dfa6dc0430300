"""The parent of every managed process: `reaper.py CHANNEL GRACE_S SCRATCH COMMAND...`. No descendant outlives it.

CHANNEL is a socket's descriptor, or 0 for standard input and output, which are all that `srun` passes on. A line that
comes in is a number of seconds within which the process must end. The channel closes however its owner dies, and the
process then has GRACE_S. The lines that go out are `started PID`, `unstarted ERRNO`, `failure HEX` and `ended CODE`.

One runs for each rollout of a command-line agent, so it imports only what is quick, and nothing of ours.
"""

# ruff: noqa: PTH123, PTH208
import ctypes
import math
import os
import select
import signal
import sys
import time
from contextlib import suppress

FAILURE_VARIABLE = "INFLIGHT_FAILURE_PIPE"
FAILURE_BYTES = 16_000  # has to fit a pipe that nobody reads yet
FORKED_VARIABLE = "INFLIGHT_FORKED"  # the process is our child already: its pid, and the pipe for its failure
CLEANER_VARIABLE = "INFLIGHT_CLEANER"  # the process and its children clean up after the others, and get more time
CLEANERS_GRACE_S = 15.0

_TICK_S = 0.02
_LONGEST_TICK_S = 1.0  # a longer one was a suspension, which uses up no deadline
_NOTICE_S = 0.2  # for an orphan that ends by itself once its input closes
_LEFTOVER_GRACE_S = 2.0  # enough to unlink shared memory and close a sandbox
_KILL_PATIENCE_S = 20.0  # freeing a GPU's memory can take seconds
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# They clean up after the others: vLLM's shared memory alone is hundreds of megabytes.
_CLEANERS = (b"multiprocessing.resource_tracker", os.fsencode(__file__))


def signal_on_parents_death(number: int) -> None:
    """Only Linux can. It reaches a frozen process too."""
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """They become our children, whatever session they have moved to."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


class _Reaper:
    def __init__(self, channel: int, grace_s: float) -> None:
        self.code: int | None = None
        self.ordered = False
        self._orders, self._reports = [os.dup(channel)], os.dup(channel or 1)
        self._grace_s, self._left_s = grace_s, math.inf
        self._pid = 0
        if channel:
            os.close(channel)
        else:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(2, 1)
        self._woken, waking = os.pipe()
        os.set_blocking(waking, False)
        signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
        # Job schedulers signal every process of a job, and this one has to be the last to go.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def run(self, command: list[str]) -> None:
        forked = os.environ.get(FORKED_VARIABLE)
        self._pid, failures = map(int, forked.split()) if forked else self._start(command)
        self.report("started", self._pid)
        for descriptor in map(int, os.listdir("/dev/fd")):  # or their other ends would not see the process close them
            with suppress(OSError):
                if descriptor not in (2, failures) and os.get_inheritable(descriptor):
                    os.close(descriptor)
        os.set_blocking(failures, False)
        while self._reap() and self.code is None:
            self._wait(None if self._left_s == math.inf else _TICK_S)
            if self._left_s <= 0:
                os.kill(self._pid, signal.SIGKILL)
        self._end_leftovers()
        with suppress(BlockingIOError):
            self.report("failure", os.read(failures, FAILURE_BYTES).hex())

    def report(self, what: str, value: object) -> None:
        with suppress(OSError), open(self._reports, "w", closefd=False) as channel:
            print(what, value, file=channel)

    def _start(self, command: list[str]) -> tuple[int, int]:
        failures, failing = os.pipe()
        os.environ[FAILURE_VARIABLE] = f"{os.getpid()} {failing}"
        os.set_inheritable(failing, True)
        executed, executing = os.pipe()
        if not (pid := os.fork()):
            try:
                os.setsid()
                signal_on_parents_death(signal.SIGKILL)
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
                    signal.signal(number, signal.SIG_DFL)
                os.execvp(command[0], command)
            except OSError as error:
                self.report("unstarted", error.errno)
            finally:
                os._exit(127)
        os.close(executing)
        os.read(executed, 1)
        return pid, failures

    def _wait(self, timeout_s: float | None) -> None:
        """Until a child ends or an order comes."""
        began = time.monotonic()
        ready = select.select([self._woken, *self._orders], [], [], timeout_s)[0]
        self._left_s -= min(time.monotonic() - began, _LONGEST_TICK_S)
        if self._woken in ready:
            os.read(self._woken, 4096)
        if set(self._orders) & set(ready):
            self._obey()

    def _obey(self) -> None:
        """An order replaces the one before it, but neither 0 nor the owner's death can be taken back."""
        orders = []
        with suppress(ConnectionError):
            orders = [float(order) for order in os.read(self._orders[0], 4096).split()]
        if orders and all(orders):
            self._left_s = orders[-1]
        else:
            self._left_s, self._orders = min(self._left_s, 0 if orders else self._grace_s), []
        if not self.ordered and self.code is None and self._left_s > 0:
            self._signal_all(signal.SIGCONT)  # a frozen process would never hear of it
            time.sleep(0 if orders else _NOTICE_S)
            os.kill(self._pid, signal.SIGTERM)
        self.ordered = True

    def _reap(self) -> bool:
        """Collects those that have ended, or a long run would fill the process table. Whether any is left."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self.code = os.waitstatus_to_exitcode(ended[1])
            return True
        return False

    def _end_leftovers(self) -> None:
        self._left_s = min(self._left_s, self._grace_s, _LEFTOVER_GRACE_S)
        self._signal_all(signal.SIGTERM)
        self._signal_all(signal.SIGCONT)
        while self._reap() and self._left_s > -_KILL_PATIENCE_S:
            if self._left_s <= 0:
                for pid in _descendants():
                    with suppress(OSError):
                        if self._left_s < -CLEANERS_GRACE_S or not _is_cleaner(pid):
                            os.kill(pid, signal.SIGKILL)
            self._wait(_TICK_S)
        self._signal_all(signal.SIGKILL)
        if self._reap():
            print(f"these processes outlast SIGKILL: {_descendants()}", file=sys.stderr)

    def _signal_all(self, number: int) -> None:
        others = _descendants() if self.code is None or self._reap() else []
        for pid in [-self._pid, *others]:  # the group is all that can be reached where orphans are not adopted
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else [])):
        with suppress(OSError, IndexError):
            children.setdefault(int(_read(pid, "stat").rpartition(b")")[2].split()[1]), []).append(pid)
    family = [os.getpid()]
    for pid in family:
        family += children.pop(pid, [])
    return family[1:]


def _is_cleaner(pid: int) -> bool:
    return any(map(_read(pid, "cmdline").count, _CLEANERS)) or f"{CLEANER_VARIABLE}=".encode() in _read(pid, "environ")


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def main(channel: str, grace_s: str, scratch: str, *command: str) -> int:
    signal_on_parents_death(signal.SIGCONT)
    adopt_orphans()
    reaper = _Reaper(int(channel), float(grace_s))
    reaper.run(list(command))
    if scratch:
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    reaper.report("ended", code := reaper.code or 0)
    return 0 if reaper.ordered else code if code >= 0 else 128 - code  # srun would call an ordered end an error


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
