"""What a folder would hold after a crash just before, and just after, each change that is made to it.

One run is watched, and each of its crash points gives three outcomes:

- "kill": the process dies, and the kernel still has all that was written;
- "power cut": of each file and each folder, only what was synced remains;
- "torn": the names reached the disk, but of what each file was given since its last sync, only half.
"""

import os
import re
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from contracts.store import files

_CHANGES = ("fsync", "link", "rename", "replace", "unlink", "mkdir", "rmdir", "ftruncate")
_NO_STATE = ("processes", "logs")


@dataclass
class Crash:
    point: str
    contents: dict  # by relative path: a file's bytes, or None for a folder
    note: object  # what `Disk.watching` was told to note at that moment

    def restore(self, root):
        root.mkdir(parents=True)
        for name, content in self.contents.items():
            (root / name).mkdir() if content is None else (root / name).write_bytes(content)


class Disk:
    def __init__(self, root):
        """`root` is an empty folder."""
        self.points = 0
        self._root, self._lock = root, threading.RLock()
        self._crashes = {}
        self._handles = {}  # by inode, and held so that no inode's number is used twice
        self._synced = {}  # by inode: a file's bytes, or a folder's entries
        self._open = os.open

    @property
    def crashes(self):
        """One of each outcome. Those that differ only inside unfinished files and folders count as one."""
        return list(self._crashes.values())

    @contextmanager
    def watching(self, note):
        from trainer.saving import publish, shards

        self._note = note
        targets = [(os, name) for name in _CHANGES]
        targets += [(files, "_write"), (Path, "write_bytes"), (shards, "save_file"), (publish, "save_file")]
        with ExitStack() as stack:
            for owner, name in targets:
                stack.enter_context(mock.patch.object(owner, name, self._wrapped(name, getattr(owner, name))))
            stack.callback(lambda: [os.close(handle) for handle in self._handles.values()])
            self._look(self._root)
            yield self

    def _wrapped(self, name, function):
        def change(*arguments, **options):
            with self._lock:
                if not self._concerns(*arguments, *options.values()):
                    return function(*arguments, **options)
                self._crash(f"before {name}{arguments!s:.200}")
                result = function(*arguments, **options)
                if name == "fsync":
                    self._sync(os.fstat(arguments[0]).st_ino)
                self._crash(f"after {name}{arguments!s:.200}")
                return result

        return change

    def _concerns(self, *arguments):
        self._look(self._root)  # a file may be new
        for each in arguments:
            if isinstance(each, Path) and each.is_relative_to(self._root):
                return not set(each.parts) & set(_NO_STATE)
            if type(each) is int and _inode(each) in self._handles:
                return True
        return False

    def _sync(self, inode):
        handle = self._handles[inode]
        if not os.path.isdir(handle):  # noqa: PTH112
            self._synced[inode] = self._read(inode)
            return
        entries = self._synced[inode] = _entries(handle)
        # A rename is atomic, so a folder that has arrived here is no longer where it was.
        arrived = {child for child, is_folder in entries.values() if is_folder}
        for other, listed in self._synced.items():
            if other != inode and isinstance(listed, dict):
                self._synced[other] = {name: each for name, each in listed.items() if each[0] not in arrived}

    def _look(self, path):
        """Takes hold of each inode below a folder, and returns the folder's."""
        try:
            handle = self._open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        if self._handles.setdefault(inode := _inode(handle), handle) != handle:
            os.close(handle)
        if os.path.isdir(self._handles[inode]):  # noqa: PTH112
            for name, (child, is_folder) in _entries(self._handles[inode]).items():
                if is_folder or child not in self._handles:
                    self._look(path / name)
        return inode

    def _crash(self, point):
        self.points += not point.startswith("after _write")  # that one is the moment after its fsync
        root, note = self._look(self._root), self._note()
        live = lambda inode: _entries(self._handles[inode])  # noqa: E731
        outcomes = {
            "kill": (live, self._read),
            "power cut": (lambda inode: self._synced.get(inode, {}), lambda inode: self._synced.get(inode, b"")),
            "torn": (live, self._torn),
        }
        for kind, (entries, content) in outcomes.items():
            contents = dict(self._walk(root, "", entries, content))
            key = frozenset(map(_blurred, contents.items()))
            # The latest is kept, since by then the most has been promised.
            self._crashes[key] = Crash(f"{kind} {point}", contents, note)

    def _walk(self, inode, prefix, entries, content):
        for name, (child, is_folder) in entries(inode).items():
            if child in self._handles:
                yield prefix + name, None if is_folder else content(child)
                if is_folder:
                    yield from self._walk(child, f"{prefix}{name}/", entries, content)

    def _read(self, inode):
        data = os.pread(self._handles[inode], 2**20, 0)
        return self._synced[inode] if self._synced.get(inode) == data else data  # one copy in memory

    def _torn(self, inode):
        data = self._read(inode)
        return data[: (len(self._synced.get(inode, b"")) + len(data)) // 2]


def _inode(descriptor):
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None


def _entries(handle):
    with os.scandir(handle) as found:
        return {each.name: (each.inode(), each.is_dir()) for each in found if each.name not in _NO_STATE}


def _blurred(item):
    name, content = item
    unfinished = re.match(r"(.*?\.staging-[^/]*)-\w{8}", name)
    return unfinished[1] if unfinished else (name, content)
