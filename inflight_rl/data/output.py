"""What a command writes for other programs: files, and lines of JSON."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from contracts.store import files
from inflight_common.errors import ConfigError

# JSON may hold these unescaped, but a terminal would act on them, or a reader take them for the end of a line.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def json_line(value: object) -> bytes:
    line = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode())
    return f"{line}\n".encode()


def print_json(value: object) -> None:
    sys.stdout.buffer.write(json_line(value))


def table_format(out: Path) -> str:
    if (suffix := out.suffix.lower()) not in (".parquet", ".jsonl"):
        raise ConfigError(f"can't tell a format from the name {out}. End it in .parquet or .jsonl.")
    return suffix


def check_writable(out: Path, flag: str) -> None:
    with _staging(out, flag) as staged:
        staged.touch()
        if out.is_dir():
            raise IsADirectoryError("it is a folder")


@contextmanager
def replacing(out: Path, flag: str = "--output") -> Iterator[Path]:
    """A file to write, which takes the place of `out` only if the block ends well."""
    with _staging(out, flag) as staged:
        yield staged
        staged.replace(out)


@contextmanager
def _staging(out: Path, flag: str) -> Iterator[Path]:
    staged = files.staging_path(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield staged
    except OSError as error:
        raise ConfigError(f"can't write {out}: {error.strerror or error}. Name another file with {flag}.") from None
    finally:
        with suppress(OSError):
            staged.unlink()
