"""Finds the value that a reply states, whole, and with any that it offers beside it."""

import re
from typing import NamedTuple

from inflight_grading.marks import BOX, HEDGE, NEGATION, box_at, last_box, last_mark, marked_text
from inflight_grading.notation import ALTERS_A_NUMBER, SCALES

_NEAR = 3000  # characters on each side of the answer that are read; a value may take a third of that
_CUE = re.compile(r"\banswer[* ]{0,3}(?:is\b|:|=)", re.IGNORECASE)
_RETRACTION = re.compile(r"\b(?:wait|actually|correction|instead|oops|mistake)\b", re.IGNORECASE)
_UP_TO_LAST_DIGIT = re.compile(r".*\d", re.DOTALL)

# A formula is whatever stands between two pieces of prose. What `kept` matches holds no prose.
_TOKEN = re.compile(
    rf"(?P<box>{BOX.pattern})"
    r"|(?P<kept>\$\$[^$]++\$\$|\$(?=\S)[^$\n]++(?<=\S)\$(?!\d)|\\[(\[](?:[^\\]|\\[^][()])*+\\[)\]]"
    r"|\\[a-zA-Z]++(?: ?\{[^{}\\]*+\})?|\\.|\bpi\b)"
    r"|\n|[.:?](?=[\s*\"')$]|\Z)|(?<=[a-zA-Z]{2}):|[\u2014\u0400-\u1fff\u2600-\u27bf\u3000-\uff0c\uff1a\uff1f]++"
    r"|[\U0001f300-\U0001faff]"
    r"|(?<![\w/^])(?<![-+] )(?:[a-zA-Z\xc0-\xd6\xd8-\xf6\xf8-\u024f]{2,}+|[aAI](?= [a-z]{2}|['\u2019]))"
    r"(?:['\u2019-][a-z]++)*+(?![\w(^{/]| [-+*] )"
)
_BEFORE_FORMULA, _AFTER_FORMULA = ",;*_`\"'#)\u201c \t\r", "-,;*_`\"'!(=\u201d \t\r"
_IS_VALUE = re.compile(r"[\d\\$+^\xbc-\xbe\u2150-\u215e\u03c0\u221e]|\w ?[-*/=<>] ?\w")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|\.(?!\d)|[\n:?]")

# These three are matched against the words between two values, joined by spaces.
_ALTERNATIVE = re.compile(rf"(?:\S+ ){{0,5}}{HEDGE}(?: [a-z]+){{0,5}}(?: :)?")
_ONE_QUANTITY = re.compile(r"[a-z]+(?: and| by)?|out of|to the(?: power of)?")  # 5 to 7, 3 times 4, 2 hours 30
_NEW_CLAUSE = re.compile(
    r"is|are|was|were|equals?|gives|makes|leaves|yields|means|has|costs?|so|then|because|since|thus|therefore|hence"
    r"|as|for|in|with|at|after"
)
_DENIED = re.compile(rf"{NEGATION}[^\w.\n]*\Z", re.IGNORECASE)
_ALTERED_BEFORE = re.compile(r"\b(?:than|over|under|above|below|twice|(?:root|half|square) of)[ *]*\Z", re.IGNORECASE)
_NEGATIVE = re.compile(r"\b(?:negative|minus) \Z", re.IGNORECASE)
_SCALED = re.compile(rf"(?: (?:{'|'.join(SCALES)}|percent)\b)*", re.IGNORECASE)
_ALTERED_AFTER = re.compile(rf"\W*or\b|[ $*]*(?:{ALTERS_A_NUMBER}|and a half|is (?:not|wrong|incorrect))\b", re.I)
# A box inside a formula holds only a part of its value.
_OPERATOR_BEFORE = re.compile(r"(?:(?<![\w-])-|[/^]\{?|\\(?:sqrt|[dt]?frac(?:\{[^{}]*\})?)\{)\Z")
_OPERATOR_AFTER = re.compile(r"(?:/|\^\{?)\d| ?\\(?:sqrt|pi|times 10)\b")


class _Value(NamedTuple):
    start: int
    end: int
    text: str
    boxed: bool = False


def stated_value(reply: str, *, with_digits: bool = False) -> str:
    """The last box; or else the value after "answer is"; or else the last one. Empty if the reply states none.

    Values that are offered together are joined by commas. `with_digits` passes over formulas that have none.
    """
    if (mark := last_mark(reply)) and not BOX.match(reply, mark.start):
        reply = mark.text if marked_text(reply) else ""
    box = last_box(reply)
    cue = next(reversed(list(_CUE.finditer(reply))), None)
    if cue and _RETRACTION.search(reply, cue.end()):
        cue = None
    if box:
        values = _values_near(reply, box.start)
        chosen = [at for at, value in enumerate(values) if value.boxed and value.start <= box.start < value.end]
        return _with_neighbours(reply, values, chosen[0]) if chosen else ""
    if cue:
        values = _values_near(reply, cue.end())
        first = next((at for at, value in enumerate(values) if value.end > cue.end()), None)
        is_next = first is not None and len(_words(reply[cue.end() : values[first].start])) <= 3
        if first is not None and is_next and (not with_digits or _has_digits(values[first].text)):
            return _with_neighbours(reply, values, first)
    digits = _UP_TO_LAST_DIGIT.match(reply)
    values = _values_near(reply, digits.end() if digits else len(reply))
    if chosen := [at for at, value in enumerate(values) if not with_digits or _has_digits(value.text)]:
        return _with_neighbours(reply, values, chosen[-1])
    return reply[cue.end() if cue else 0 :].strip(": \n")  # an answer in words


def _has_digits(text: str) -> bool:
    return any(character.isnumeric() for character in text)


def _values_near(reply: str, position: int) -> list[_Value]:
    values: list[_Value] = []
    start = at = max(0, position - _NEAR)
    limit = min(len(reply), position + _NEAR)
    while start <= limit:
        token = _TOKEN.search(reply, at, limit)
        if token and token["kept"] and not BOX.search(token[0]):
            at = token.end()
        elif token and token["kept"]:
            at = token.start() + 1 + (token[0][0] == "\\")  # go on inside, where the box is
        else:
            values += _formula(reply, start, token.start() if token else limit)
            if token and token["box"]:
                values.append(_Value(*box_at(reply, token), boxed=True))
            start = at = limit + 1 if not token else values[-1].end if token["box"] else token.end()
    return values


def _formula(reply: str, start: int, end: int) -> list[_Value]:
    end = start + len(reply[start:end].rstrip(_AFTER_FORMULA))
    text = reply[start:end].lstrip(_BEFORE_FORMULA)
    bare = re.sub(r"\\[][(),;! ]|\\q?quad|\\text ?\{[^{}\d]*\}|\$", "", text)
    is_symbol = re.fullmatch(r"(\$|\\\() ?\w+ ?(\$|\\\))", text)
    return [_Value(end - len(text), end, text)] if _IS_VALUE.search(bare) or is_symbol else []


def _words(text: str) -> list[str]:
    return ["." if word == "\n" else word.lower() for word in _WORD.findall(re.sub(r"\n\s*", "\n", text))]


def _belong_together(reply: str, first: _Value, second: _Value) -> bool:
    gap = reply[first.end : second.start]
    words = " ".join(_words(gap))
    if _ALTERNATIVE.fullmatch(words):
        return True
    if first.boxed or second.boxed:
        return first.boxed and second.boxed and words.strip(". ") in ("", "and")
    return words == "and" or bool(
        _ONE_QUANTITY.fullmatch(words) and not _NEW_CLAUSE.fullmatch(words) and "," not in gap
    )


def _with_neighbours(reply: str, values: list[_Value], chosen: int) -> str:
    # The x = of "x = \boxed{2} or x = \boxed{3}" is no value of its own.
    names = {
        at for at, value in enumerate(values[1:]) if value.boxed and "=" in reply[values[at].end : value.start][:4]
    }
    kept = [value for at, value in enumerate(values) if at not in names or at == chosen or values[at].boxed]
    first = last = kept.index(values[chosen])
    while first and _belong_together(reply, kept[first - 1], kept[first]):
        first -= 1
    while last + 1 < len(kept) and _belong_together(reply, kept[last], kept[last + 1]):
        last += 1
    before, after = reply[: kept[first].start][-40:], reply[kept[last].end :][:40]
    if _DENIED.search(before) or _ALTERED_AFTER.match(after):
        return ""
    if (_OPERATOR_BEFORE if kept[first].boxed else _ALTERED_BEFORE).search(before):
        return ""
    if kept[last].boxed and _OPERATOR_AFTER.match(after):
        return ""
    stated = _worked_out(reply, kept[first : last + 1])
    return ", ".join(value.text if value.boxed else _in_prose(reply, value) for value in stated)


def _worked_out(reply: str, values: list[_Value]) -> list[_Value]:
    """Words cut a sum such as "3 cats + 4 cats = 7 cats" into several values. Only its result is stated."""
    stated: list[_Value] = []
    start = 0  # of the sum, in `stated`
    for value in values:
        words = _words(reply[stated[-1].end : value.start]) if stated else []
        if not stated or value.boxed or "and" in words or _ALTERNATIVE.fullmatch(" ".join(words)):
            start = len(stated)
        elif "=" in value.text and not re.match(r"[a-zA-Z] ?=", value.text):
            del stated[start:]
            result = value.text.rpartition("=")[2].lstrip()
            value = _Value(value.end - len(result), value.end, result)
        stated.append(value)
    return stated


def _in_prose(reply: str, value: _Value) -> str:
    text = value.text
    if re.fullmatch(r"[^a-zA-Z,]*=[^=]*", re.sub(r"\\[a-zA-Z]+", "", text)):
        text = text.rpartition("=")[2]  # a sum may begin in words, as in "half of 50 = 25"
    opened = sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))  # by an aside that holds words too, or JSON
    text = text.removeprefix("(") if opened > 0 else re.sub(r'"? ?[)}]\Z', "", text) if opened < 0 else text
    sign = "-" if _NEGATIVE.search(reply[: value.start][-10:]) else ""
    scale = _SCALED.match(reply, value.end)
    return f"{sign}{text}{scale[0] if scale else ''}"
