"""Checks that a message carries its facts (the key, the file, the value, the fix), however it is worded."""

import re


def naming(*facts):
    """A pattern, as for `match=`, of a line that holds every fact, in any order. 2 is not found in 12 or 2.5."""
    return "(?m)^" + "".join(f"(?=.*{_whole(str(fact))})" for fact in facts)


def names(text, *facts):
    return re.search(naming(*facts), text) is not None


def _whole(fact):
    before = r"(?<![\w.])(?<!\d:)" if fact[0].isdigit() else ""
    after = r"(?!\w|[.:]\d)" if fact[-1].isdigit() else ""
    return before + re.escape(fact) + after
