"""`processes/`: who is working in the folder, and how each is doing.

Each holds a lock on its file, which the kernel frees when it dies, and rewrites the file twice a second with a
heartbeat. That is a count, so a reader needs only its own clock. Nothing here outlasts a run or matters to a resume.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from contracts.store import files
from inflight_common.errors import ConfigError
from inflight_common.runtime import clock
from inflight_common.runtime.doing import Doing, current
from inflight_common.runtime.process import supervision
from inflight_common.runtime.vitals import State, vitals

_BEAT_S = 0.5
_LEAVING_S = 35.0  # a killed process keeps its lock until its memory is freed, and a stopping one saves its work
_POLL_S = 0.02


class Process(msgspec.Struct):
    role: str  # "supervisor", "orchestrator", "trainer", "rank", "inference" or "env"
    pid: int
    host: str
    name: str
    state: State = "starting"
    restarts: int = 0
    waiting: dict[str, float] = {}  # what it waits for, and for how many seconds so far
    doing: Doing = msgspec.field(default_factory=Doing)
    beat: int = 0
    step: int | None = None  # the one that a rank is at
    life: str = ""  # a supervisor's name for this start of one of its parts
    parts: list["Process"] = []  # a supervisor's, as it sees them


class Listing:
    """A process's file. It is overwritten in place, since the lock is on the file itself."""

    def __init__(self, path: Path, process: Process) -> None:
        self._path, self._process = path, process
        self._size = 0
        self._writing = threading.Lock()

    def update(self, **changes: object) -> None:
        with self._writing:
            self._process = replace(self._process, **changes)
            data = msgspec.json.encode(self._process).ljust(self._size)
            self._size = len(data)
            # Closing it is what shows the change to other hosts.
            with suppress(OSError), self._path.open("r+b", buffering=0) as file:
                file.write(data)

    @contextmanager
    def beating(self) -> Iterator[None]:
        ended = threading.Event()

        def beat() -> None:
            own, before = 0, vitals.beats
            while not ended.wait(_BEAT_S):
                own += vitals.beats == before  # until a main loop takes over
                now = {"state": vitals.state, "step": vitals.step, "waiting": vitals.waiting(), "doing": current()}
                self.update(**now, beat=own + vitals.beats)

        thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
        self.update(doing=current())
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join(_BEAT_S)
            self.update(state=vitals.state, waiting={})


class Processes:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def hold(self, role: str, name: str | None = None) -> Iterator[Listing]:
        """Be listed, with a heartbeat, under a name (by default the role) that no living process has."""
        with self.hold_for(os.getpid(), role, name or role, *supervision()) as listing, listing.beating():
            yield listing

    @contextmanager
    def hold_for(self, pid: int, role: str, name: str, life: str = "", restarts: int = 0) -> Iterator[Listing]:
        """List a child, which has no heartbeat here."""
        files.make_folder(self.path)
        path = self.path / f"{name}.json"
        with path.open("a+b") as file:
            self._wait_for_exit(lambda: [] if _try_lock(file.fileno(), fcntl.LOCK_EX) else [_read(path)])
            file.truncate(0)
            listing = Listing(path, Process(role, pid, socket.gethostname(), name, restarts=restarts, life=life))
            listing.update()
            yield listing

    def alive(self) -> list[Process]:
        found = []
        for path in sorted(self.path.glob("*.json")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                if not _try_lock(file.fileno(), fcntl.LOCK_SH) and (process := _read(path)):
                    found.append(process)
        return found

    def overview(self) -> list[Process]:
        """The living, and with pid 0 the parts that a supervisor has yet to start or to hear from."""
        alive = self.alive()
        parts = [part for process in alive for part in process.parts]
        silent = {part.life for part in parts if part.state == "silent"}
        parts = [part for part in parts if part.state != "finished"]
        lives = {process.life for process in alive}
        listed = [replace(each, state="silent") if each.life in silent else each for each in alive]
        return [*(replace(each, parts=[]) for each in listed), *(part for part in parts if part.life not in lives)]

    def is_restarting(self, role: str) -> bool:
        """Whether a supervisor has noticed trouble with a part in this role, and will have it back."""
        parts = [part for process in self.alive() for part in process.parts if part.role == role]
        return any(part.state in ("silent", "restarting", "starting") for part in parts)

    def last(self, name: str) -> Process | None:
        """What the latest process of this name wrote, be it alive or not."""
        return _read(self.path / f"{name}.json")

    def trainer_step(self) -> int | None:
        """The step that the trainer is at. In a replay it publishes nothing, so only this shows that it gets on."""
        rank = self.last("rank-0")
        return rank.step if rank else None

    def wait_until_gone(self, which: Callable[[Process], bool]) -> None:
        """For a supervisor. The parts of the one before it are on their way out, since it has the lock."""
        self._wait_for_exit(lambda: [each for each in self.alive() if which(each)], orphans_leave=True)

    def _wait_for_exit(self, holders: Callable[[], Sequence[Process | None]], orphans_leave: bool = False) -> None:
        """Wait for those that are leaving. One that shows by its heartbeat that it works on is refused at once."""
        deadline, first = clock.now() + _LEAVING_S, dict[tuple[str, int], int]()
        while found := holders():
            late = clock.now() > deadline
            for each in filter(None, found):
                beating = first.setdefault((each.name, each.pid), each.beat) != each.beat
                if late or (beating and each.state != "stopping" and not (orphans_leave and each.life)):
                    kind = "running" if beating else "frozen"
                    raise self._in_use(f"a {kind} {each.role} (pid {each.pid} on {each.host})")
            if late:
                raise self._in_use("another process")
            time.sleep(_POLL_S)

    def _in_use(self, who: str) -> ConfigError:
        return ConfigError(f"{self.path.parent} is in use by {who}. Stop it, or set another output_dir.")


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise ConfigError(
            f"the run folder's file system can't lock files ({error.strerror}). "
            "Mount it with locking (for Lustre, -o flock), or set another output_dir."
        ) from None
    return True


def _read(path: Path) -> Process | None:
    for _ in range(3):  # a read may meet a write
        try:
            return msgspec.json.decode(path.read_bytes(), type=Process)
        except FileNotFoundError:
            break
        except (msgspec.DecodeError, UnicodeDecodeError):
            time.sleep(0.001)
    return None
