"""JSON that carries its format and a checksum, as a whole file or as a line.

The last key, "crc32", covers the object's compact form up to that key's comma. So it holds if the layout changes, as
it does when git converts line ends.
"""

import re
import zlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from loguru import logger

from inflight_common.errors import ConfigError, DamagedFileError

FORMAT = 1
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError)

_ENDING = re.compile(rb',"crc32":"([0-9a-f]{8})"}')
_ENDING_BYTES = 20

T = TypeVar("T")


class Versioned(msgspec.Struct):
    format: int


def check_format(where: object, found: int, newest: int = FORMAT) -> None:
    if found > newest:
        raise ConfigError(f"{where} has format {found}, and this release reads up to {newest}. Upgrade inflight-rl.")


def line(fields: Mapping[str, Any], enc_hook: Callable[[Any], Any] | None = None) -> bytes:
    covered = msgspec.json.encode({"format": FORMAT, **fields}, enc_hook=enc_hook)[:-1]
    return b'%b,"crc32":"%08x"}\n' % (covered, zlib.crc32(covered))


def document(record: msgspec.Struct) -> bytes:
    return msgspec.json.format(line(msgspec.to_builtins(record))) + b"\n"


def decode(data: bytes, kind: type[T], where: object, newest_format: int = FORMAT) -> T:
    try:
        if not (whole := _holds(data.rstrip())):
            whole = _holds(msgspec.json.format(data, indent=-1))
        if whole is not False:  # a later format may be checked in another way
            check_format(where, msgspec.json.decode(data, type=Versioned).format, newest_format)
        if not whole:
            raise DamagedFileError(f"{where} is damaged: it fails its checksum")
        return msgspec.json.decode(data, type=kind)
    except MALFORMED as error:
        raise DamagedFileError(f"{where} is damaged: {error}") from None


def decode_line(data: bytes, path: Path, offset: int) -> dict[str, Any] | None:
    """The line's own fields. A damaged one is named in a warning, and gives None."""
    try:
        fields = decode(data, dict[str, Any], f"the line at byte {offset} of {path}")
    except DamagedFileError as error:
        warn_once(f"{error}. It is left out.")
        return None
    del fields["format"], fields["crc32"]
    return fields


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """For readers that poll."""
    logger.warning("{}", message)


def _holds(compact: bytes) -> bool | None:
    """None if there is no checksum."""
    ending = _ENDING.fullmatch(compact[-_ENDING_BYTES:])
    return None if ending is None else zlib.crc32(memoryview(compact)[:-_ENDING_BYTES]) == int(ending[1], 16)
