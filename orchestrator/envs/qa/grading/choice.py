"""Multiple choice."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase
from typing import Literal

from orchestrator.envs.qa.grading.grader import Grader, marked, plain
from orchestrator.envs.qa.question import Question
from orchestrator.envs.qa.reading.rows import Row

LETTERS = ascii_uppercase
_INSTRUCTION = "Answer with the letter of the right choice."
_BARE_LETTER = re.compile(r"\(?([a-z])\)?")
_STATED = re.compile(r"\b(?:answer|choice|option)(?: is\b:?|:)\s*", re.IGNORECASE)
_LEADING_LETTER = re.compile(r"\(?([A-Z])(?:[.):,]|\s*$|\s*\n| -| \(| because\b)")
_ANOTHER_LETTER = re.compile(r"\A\W*(?:or |and )?\(?[A-Z](?:\W*$|[.),])|^\s*\(?[A-Z][.)] ", re.MULTILINE)


class Choice(Grader):
    choices_column: str | list[str] | None = None
    first_choice: Literal[0, 1] | None = None  # where answers are positions

    def prepare(self, questions: Sequence[Question]) -> None:
        for question in questions:
            choices = self._choices(question.row)
            question.answers = [self._letter(answer, choices, question.row) for answer in question.answers]
            if choices:
                listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
                question.messages[-1]["content"] += f"\n\n{listed}\n\n{_INSTRUCTION}"

    def matches(self, reply: str, answer: str, question: Question) -> bool:
        given = _STATED.split(marked(reply).replace("**", ""))[-1].strip()
        if bare := _BARE_LETTER.fullmatch(plain(given)):
            return bare[1].upper() == answer
        choices = [plain(choice) for choice in self._choices(question.row)]
        if plain(given) in choices:
            return choices[LETTERS.index(answer)] == plain(given)
        leading = _LEADING_LETTER.match(given)
        return bool(leading and leading[1] == answer and not _ANOTHER_LETTER.search(given[leading.end() :]))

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
