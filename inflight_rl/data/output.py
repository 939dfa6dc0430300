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


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `out` only if the block ends well."""
    staged = files.staging_path(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield staged
        staged.replace(out)
    except OSError as error:
        raise ConfigError(f"can't write {out}: {error.strerror or error}. Name another file with --output.") from None
    finally:
        with suppress(OSError):
            staged.unlink()
