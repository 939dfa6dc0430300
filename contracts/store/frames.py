"""The binary format of the log: a header, then frames of length, CRC-32 and payload."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self, TypeVar

import msgspec

from contracts.errors import DamagedFileError
from contracts.store.files import FORMAT, check_format, commit_file

_MAGIC = b"IFRL"
_HEADER = struct.Struct("<4sIQ")  # the last is the size at which the file was committed
_FRAME = struct.Struct("<QI")

T = TypeVar("T")


def framed(payloads: Iterable[bytes]) -> Iterator[bytes]:
    for payload in payloads:
        length = struct.pack("<Q", len(payload))
        # The length is checked too, so that a run of zeros is no valid frame.
        yield _FRAME.pack(len(payload), zlib.crc32(payload, zlib.crc32(length)))
        yield payload


def commit_frames(path: Path, payloads: Iterable[bytes]) -> bool:
    parts = list(framed(payloads))
    return commit_file(path, [_HEADER.pack(_MAGIC, FORMAT, _HEADER.size + sum(map(len, parts))), *parts])


class FrameReader:
    """Reads a file's frames in order. A torn or altered frame raises `DamagedFileError`."""

    def __init__(self, path: Path, offset: int = _HEADER.size, *, appended_to: bool = False) -> None:
        self.path = path
        self.offset = offset  # of the next frame
        self._file = path.open("rb")
        try:
            self._size = os.fstat(self._file.fileno()).st_size
            header = self._file.read(_HEADER.size)
            magic, version, committed = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if magic != _MAGIC or not version:
                raise DamagedFileError(f"{path} is damaged: it does not start as an inflight-rl log file does")
            check_format(path, version)
            if not _HEADER.size <= committed <= self._size or (committed < self._size and not appended_to):
                raise DamagedFileError(f"{path} is damaged: it has {self._size} bytes, not {committed}")
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._file.close()

    @property
    def ended(self) -> bool:
        return self.offset >= self._size

    def read(self) -> bytes:
        length, checksum = self._frame()
        payload = self._file.read(length)
        if zlib.crc32(payload, zlib.crc32(struct.pack("<Q", length))) != checksum:
            raise self._damaged("fails its checksum")
        self.offset += _FRAME.size + length
        return payload

    def decode(self, kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(self.read(), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._damaged(f"follows one that can't be decoded ({error})") from None

    def skip(self) -> None:
        self.offset += _FRAME.size + self._frame()[0]

    def _frame(self) -> tuple[int, int]:
        self._file.seek(self.offset)
        head = self._file.read(_FRAME.size)
        if len(head) < _FRAME.size or self.offset + _FRAME.size + _FRAME.unpack(head)[0] > self._size:
            raise self._damaged("is cut short")
        length, checksum = _FRAME.unpack(head)
        return length, checksum

    def _damaged(self, how: str) -> DamagedFileError:
        return DamagedFileError(f"{self.path} is damaged: the frame at byte {self.offset} {how}")
