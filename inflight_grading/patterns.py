"""Searches a reply with a user's regular expression. Run it only through `bounded`."""

import re

from inflight_grading.marks import is_hedged, plain


def found(reply: str, answer: str, pattern: str | None, case_sensitive: bool) -> bool:
    """Without a `pattern`, the answer is one."""
    flags = re.NOFLAG if case_sensitive else re.IGNORECASE
    if not pattern:
        return bool(re.search(answer, reply, flags))
    if not (matches := list(re.finditer(pattern, reply, flags))):
        return False
    last = matches[-1]
    given = next((group for group in last.groups() if group is not None), last[0])
    return plain(given, case_sensitive) == plain(answer, case_sensitive) and not is_hedged(reply, *last.span())
