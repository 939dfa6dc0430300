"""Each call in flight is an open socket, at both of its ends."""

import resource
from contextlib import suppress


def raise_open_file_limit() -> int:
    """Returns the limit now in force. macOS names no hard limit, yet refuses a soft one that is too high."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 65536, 10240):
        with suppress(ValueError, OSError):
            if wanted > soft >= 0:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft
