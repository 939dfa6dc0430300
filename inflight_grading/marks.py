"""Where a reply marks its answer, and whether it offers another beside it. All of it takes linear time."""

import re
import unicodedata
from typing import NamedTuple

HEDGE = r"(?:or|maybe|perhaps|possibly|alternatively|otherwise|unless|(?:could|might|may) (?:also |well )?be)"
NEGATION = r"(?:\bnot|n['\u2019]t|\bnever|\bcannot)(?: (?:be|equal|equal to))?"
BOX = re.compile(r"\\(?:boxed|fbox) ?\{")

_NEAR = 200  # characters beside an answer in which a hedge is looked for
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_LAST_LINE = re.compile(r"^#### ([^\n]*+)\s*+\Z", re.MULTILINE)
_OFFERED_BEFORE = re.compile(
    rf"(?:\bor(?:\W+(?:{HEDGE}|else|it|is|s|the|answer|option|choice))*|{NEGATION})[^\w.]*\Z", re.IGNORECASE
)
_OFFERED_AFTER = re.compile(r"\W*(?:or\b|is (?:not|wrong|incorrect)\b)|[^\w\n]*(?:maybe|perhaps|possibly)\b", re.I)
_COMMAND = re.compile(r"\\[a-zA-Z]+")
_STYLED = re.compile(r"\\(?:text\w*|math(?:rm|bf|it|sf)|mbox|boldsymbol) ?\{([^{}]*)\}")


class Mark(NamedTuple):
    start: int
    end: int
    text: str  # what it holds; nothing if it is never closed


def box_at(text: str, opening: re.Match[str]) -> Mark:
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return Mark(opening.start(), brace.end(), text[opening.end() : brace.start()].strip())
    return Mark(opening.start(), len(text), "")


def last_box(text: str) -> Mark | None:
    openings = list(BOX.finditer(text))
    return box_at(text, openings[-1]) if openings else None


def last_tag(text: str) -> Mark | None:
    if (start := text.rfind("<answer>")) < 0:
        return None
    inside, closing, after = text[start + len("<answer>") :].partition("</answer>")
    return Mark(start, len(text) - len(after), inside.strip() if closing else "")


def last_mark(text: str) -> Mark | None:
    """The last \\boxed{}, <answer> tag or closing line of ####. Of two that are nested, the outer."""
    line = _LAST_LINE.search(text)
    marks = [last_box(text), last_tag(text), line and Mark(line.start(), len(text), line[1].strip())]
    return max(filter(None, marks), key=lambda mark: (mark.end, -mark.start), default=None)


def is_hedged(text: str, start: int, end: int) -> bool:
    """Whether the words around an answer deny it, or offer it as one of several."""
    before, after = (_COMMAND.sub(" ", side) for side in (text[max(0, start - _NEAR) : start], text[end : end + _NEAR]))
    return bool(_OFFERED_BEFORE.search(before) or _OFFERED_AFTER.match(after))


def marked_text(text: str, *, tags_only: bool = False) -> str | None:
    """What a reply marks as its answer. None if it marks none, and empty if the mark is unclosed or hedged."""
    find = last_tag if tags_only else last_mark
    if not (mark := find(text)):
        return None
    # Marks with no word between them are one list of guesses.
    earlier = find(text[: mark.start])
    listed = earlier and earlier.text != mark.text and _lists(text[earlier.end : mark.start])
    if listed or is_hedged(text, mark.start, mark.end):
        return ""
    inner = None if tags_only else last_box(mark.text)
    if inner and is_hedged(mark.text, inner.start, inner.end):
        return ""
    said = inner.text if inner else mark.text
    styled = None if tags_only else _STYLED.fullmatch(said)
    return styled[1].strip() if styled else said


def final_answer(solution: str) -> str:
    """A reference may be a worked solution that marks its answer."""
    mark = last_mark(solution)
    mark = (last_box(mark.text) or mark) if mark else None
    return mark.text if mark and mark.text else solution


def plain(text: str, case_sensitive: bool = False) -> str:
    """Without what makes no difference to an answer: spacing, a full stop, and quotes or bold type around it."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    text = re.sub(r"""^(\*\*|["'`])(.+)\1(\.?)$""", r"\2\3", text)
    text = re.sub(r"(?<=[^.])\.$", "", text)
    return text if case_sensitive else text.casefold()


def unstyled(text: str) -> str:
    return _STYLED.sub(r"\1", text)


def _lists(gap: str) -> bool:
    return re.findall(r"\w+", _COMMAND.sub(" ", gap)) in ([], ["and"])
