"""Tells a full disk from other failures, whichever library met it."""

import errno
import re

from inflight_common.errors import DiskFullError, RunError, causes

ADVICE = "Free some room or lower the numbers in [keep]. The same command then resumes the run."

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Libraries in other languages, safetensors among them, pass the system's error on as text.
_SAID = re.compile("No space left on device|Dis[ck] quota exceeded|File too large")


def full_disk(error: BaseException) -> DiskFullError | None:
    """The error to show in place of this one, if a full disk led to it."""
    for each in causes(error):
        if isinstance(each, DiskFullError):
            return each
        if isinstance(each, OSError) and each.errno in _FULL:
            where = f" at {each.filename}" if isinstance(each.filename, str) else ""
            return DiskFullError(f"the disk is full ({each.strerror}{where}). {ADVICE}")
        # Our own messages may quote an environment, whose sandbox has a disk of its own.
        if not isinstance(each, RunError) and (said := _SAID.search(str(each))):
            return DiskFullError(f"the disk is full ({said[0]}). {ADVICE}")
    return None
