"""Multiple choice."""

import ast
import re
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase
from typing import Literal

from inflight_grading.marks import HEDGE, is_hedged, marked_text, plain, unstyled
from orchestrator.worker.envs.qa.grading.grader import Grader
from orchestrator.worker.envs.qa.question import Question
from orchestrator.worker.envs.qa.reading.rows import Row

LETTERS = ascii_uppercase
_INSTRUCTION = "Answer with the letter of the right choice."
_DECORATION = re.compile(r"\*+|[`$\"]|\\[][()]")
_CUES = [re.compile(rf"\b{word}(?: is\b:?|:)", re.IGNORECASE) for word in ("answer", "(?<!other )(?:choice|option)")]
_NAMED = re.compile(r"\A(?:option|choice) ", re.IGNORECASE)
_BARE_LETTER = re.compile(r"[(\[]?([a-z])[)\]]?!?")
_LEADING_LETTER = re.compile(
    r"[(\[]?([A-Z])(?:[.):,\]]|\s*+\Z|[ \t]*+\n| [-\u2013\u2014(]|(?= (?:because|since)\b)| is (?:correct|right)\b)"
)
# A and I are also words.
_LETTER = re.compile(
    r"(?<![\w'.-])(?!I['\u2019]|[AI] (?!is\b|or\b|and\b|could\b|might\b|may\b)[a-z])[A-Z](?![\w-])"
    r"|\(([a-z])\)|\bor ([b-z])\b"
)
_SENTENCE_END = re.compile(r"\n|(?<=\w\w)[.!?] ")
_OFFERS = re.compile(rf"\b(?:{HEDGE}|also|too\W*\Z|either|possible|probably|actually|wait|if not)\b", re.IGNORECASE)
_RULES_OUT = re.compile(
    r"n't\b|\b(?:not|wrong|incorrect|false|because|since|whereas|while|unlike|rather than|out)\b", re.I
)


class Choice(Grader):
    choices_column: str | list[str] | None = None
    first_choice: Literal[0, 1] | None = None  # where answers are positions

    def complete(self, question: Question) -> None:
        choices = self._choices(question.row)
        question.answers = [self._letter(answer, choices, question.row) for answer in question.answers]
        if choices:
            listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
            question.messages[-1]["content"] += f"\n\n{listed}\n\n{_INSTRUCTION}"

    async def matches(self, reply: str, answer: str, question: Question) -> bool:
        marked = marked_text(reply)
        text = _DECORATION.sub("", unstyled(reply if marked is None else marked))
        choices = [plain(choice) for choice in self._choices(question.row)]
        cues = next(filter(None, (list(cue.finditer(text)) for cue in _CUES)), None)
        start = cues[-1].end() if cues and not is_hedged(text, cues[-1].start(), len(text)) else 0
        given = _NAMED.sub("", text[start:].strip())
        bare = _BARE_LETTER.fullmatch(plain(given).rstrip())
        if bare and bare[1].upper() in LETTERS[: len(choices) or None]:
            return bare[1].upper() == answer
        # As it was written first, since a choice may be a formula.
        for whole in (plain(marked or reply), plain(given)):
            for spelled in (choices, [_DECORATION.sub("", unstyled(choice)) for choice in choices]):
                if whole in spelled:
                    return spelled[LETTERS.index(answer)] == whole
        leading = _LEADING_LETTER.match(given)
        return bool(leading and leading[1] == answer and not _offers_another(given[leading.end() :], answer, choices))

    def _choices(self, row: Row) -> list[str]:
        """Empty where the question itself lists them."""
        named = self.choices_column or ("choices" if row.has("choices") else list(takewhile(row.has, LETTERS)))
        for name in [named] if isinstance(named, str) else named:
            if not row.has(name):
                raise row.error(f"there is no column {name!r}. Correct choices_column in args")
        if isinstance(named, list):
            choices = [row.get(name) for name in named]
            while choices and choices[-1] in (None, ""):  # this question has fewer choices than others
                choices.pop()
        else:
            choices = row.get(named)
            with suppress(ValueError, SyntaxError, TypeError):
                choices = ast.literal_eval(choices.strip()) if isinstance(choices, str) else choices
            choices = choices.get("text", list(choices.values())) if isinstance(choices, dict) else choices
        if not isinstance(choices, list) or (named and not 2 <= len(choices) <= len(LETTERS)):
            raise row.error(f'the choices are {choices!r:.80}. Give from 2 to 26, as in ["red", "blue"]')
        return [row.text(choice, "choice") for choice in choices]

    def _letter(self, answer: str, choices: list[str], row: Row) -> str:
        letters = LETTERS[: len(choices) or None]
        if self.first_choice is not None:
            meant = {str(position): letter for position, letter in enumerate(letters, self.first_choice)}
        else:
            meant = {plain(choice): letter for choice, letter in zip(choices, letters, strict=False)}
            meant |= {form.format(letter.lower()): letter for letter in letters for form in ("{}", "({})", "{})")}
        if plain(answer) not in meant:
            raise row.error(
                f"the answer {answer!r:.80} names none of the choices. Give a choice's letter or text or, "
                "with first_choice = 0 or 1 in args, its position"
            )
        return meant[plain(answer)]


def _offers_another(rest: str, letter: str, choices: list[str]) -> bool:
    """Whether what follows a letter takes it back, or names another choice other than to rule it out."""
    texts = dict(zip(LETTERS, choices, strict=False))
    if own := texts.pop(letter, ""):  # which may hold letters and hedges, as "A or B" does
        rest = re.sub(rf"\A\W*{re.escape(own)}(?!\w)", "", rest, flags=re.IGNORECASE)
    if is_hedged(rest, 0, 0):
        return True
    for number, sentence in enumerate(_SENTENCE_END.split(rest)):
        named = {(found[1] or found[2] or found[0]).upper() for found in _LETTER.finditer(sentence)}
        by_letter = named & (texts.keys() if choices else set(LETTERS) - {letter})
        said = plain(sentence).strip(" ,:-()")
        by_text = any(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", said) for text in texts.values() if text in said)
        offered, ruled_out = _OFFERS.search(sentence), _RULES_OUT.search(sentence)
        # "Not A or D" rules both out, and "maybe D, I'm not sure" does not.
        if (
            (by_letter or by_text)
            and offered
            and not (ruled_out and offered[0] == "or" and ruled_out.end() < offered.start())
        ):
            return True
        if (by_letter and not ruled_out) or (not number and said in texts.values()):
            return True
    return False
