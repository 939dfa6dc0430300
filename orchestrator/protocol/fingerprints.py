"""What a worker loaded, in short: from this a resume tells which examples are which, and what was edited."""

from collections.abc import Iterator

from msgspec import Struct

CONTENT_BYTES, ID_BYTES = 8, 4


class Rows(Struct, omit_defaults=True):
    """An environment's training examples. It is stored, so a new field needs a default."""

    count: int
    sample: bytes = b""  # the contents of a few rows; empty if they differ each time they are read
    contents: bytes = b""  # a hash of each row; empty if the rows are known only by their positions
    ids: bytes = b""  # a hash of each row's `example_id`, which tells rows of one content apart


class Fingerprints(Struct):
    rows: Rows
    evaluated: bytes  # the contents of the examples that are evaluated on, if they can be had
    code: dict[str, str]  # a digest for each module


def what_changed(before: Fingerprints | None, now: Fingerprints | None) -> str | None:
    """What differs between two loads of one environment."""
    if before is None or now is None:
        return None
    pairs = [(before.rows.sample, now.rows.sample), (before.rows.contents, now.rows.contents)]
    if any(old and new and old != new for old, new in [*pairs, (before.evaluated, now.evaluated)]):
        return "the examples"
    return "the code" if before.code != now.code else None


def each_content(contents: bytes) -> Iterator[bytes]:
    return (contents[start : start + CONTENT_BYTES] for start in range(0, len(contents), CONTENT_BYTES))
