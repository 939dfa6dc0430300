"""The binary format of the log: a header, then frames of length, CRC-32 and payload."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from contracts.store import files
from contracts.store.checked_json import FORMAT, MALFORMED, check_format
from inflight_common.errors import DamagedFileError

_MAGIC = b"IFRL"
_HEADER = struct.Struct("<4sIQI")  # the magic, the format, the file's size as committed, and their CRC-32
_FRAME = struct.Struct("<QI")

T = TypeVar("T")


def framed(payloads: Iterable[bytes]) -> Iterator[bytes]:
    for payload in payloads:
        yield _FRAME.pack(len(payload), _checksum(payload))
        yield payload


def commit_frames(path: Path, payloads: Iterable[bytes]) -> bool:
    parts = list(framed(payloads))
    return files.commit_file(path, [_header(FORMAT, _HEADER.size + sum(map(len, parts))), *parts])


class FrameReader:
    """Reads a file's frames in order. A torn or altered frame raises `DamagedFileError`."""

    def __init__(self, path: Path, offset: int = _HEADER.size, *, appended_to: bool = False) -> None:
        self.path = path
        self.offset = offset  # of the next frame
        with files.expected(path):
            self._file = path.open("rb")
        try:
            self._size = os.fstat(self._file.fileno()).st_size
            header = self._file.read(_HEADER.size)
            _, version, committed, _ = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if header != _header(version, committed) or not version:
                raise DamagedFileError(f"{path} is damaged: it does not start as an inflight-rl log file does")
            check_format(path, version)
            if not _HEADER.size <= committed <= self._size or (committed < self._size and not appended_to):
                raise DamagedFileError(f"{path} is damaged: it has {self._size} bytes, not {committed}")
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def ended(self) -> bool:
        return self.offset >= self._size

    def read(self) -> bytes:
        length, checksum = self._frame()
        payload = self._file.read(length)
        if _checksum(payload) != checksum:
            raise self._damaged("fails its checksum")
        self.offset += _FRAME.size + length
        return payload

    def decode(self, kind: type[T]) -> T:
        start = self.offset
        try:
            return msgspec.msgpack.decode(self.read(), type=kind)
        except MALFORMED as error:
            self.offset = start
            raise self._damaged(f"can't be decoded ({error})") from None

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


def _header(version: int, size: int) -> bytes:
    return _HEADER.pack(_MAGIC, version, size, zlib.crc32(_HEADER.pack(_MAGIC, version, size, 0)[:-4]))


def _checksum(payload: bytes) -> int:
    # The length is checked too, so that a run of zeros is no valid frame.
    return zlib.crc32(payload, zlib.crc32(struct.pack("<Q", len(payload))))
