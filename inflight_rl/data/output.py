"""Files that a command writes for its user."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from contracts.store import files
from inflight_common.errors import ConfigError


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
