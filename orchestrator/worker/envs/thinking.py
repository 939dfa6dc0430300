"""Tells a reply's thinking from its answer."""

import re
from dataclasses import dataclass

CLOSING_TAGS = {  # by the tag that opens the thinking
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>": "<channel|>",
}
THINKING_TAGS = {*CLOSING_TAGS, *CLOSING_TAGS.values()}

# A tag within a tool call's arguments is text.
_TAG = re.compile("|".join([r"<tool_call>(?:(?!<tool_call>).)*?</tool_call>", *map(re.escape, THINKING_TAGS)]), re.S)


@dataclass(frozen=True, slots=True)
class Parts:
    reasoning: str | None  # None if the reply has no thinking
    content: str
    unfinished: bool = False  # it ended inside its thinking, and so has no content


def split_thinking(text: str, cut_off: bool = False) -> Parts:
    """`text` is all of an assistant's turn, with whatever the prompt began it with.

    In a reply that ended by itself, a tag that is never closed and has words before it is only being mentioned.
    """
    thoughts: list[str] = []
    said: list[str] = []
    start = position = 0  # of the text that is in neither list, and of the search
    answering = False
    while tag := _TAG.search(text, position):
        position = tag.end()
        before = text[start : tag.start()]
        if closing := CLOSING_TAGS.get(tag[0]):
            answering = answering or bool(before.strip())
            if (end := text.find(closing, position)) < 0:
                if answering and not cut_off:
                    break
                return Parts(_joined([*thoughts, *said, before, text[position:]]), "", unfinished=True)
            said.append(before)
            thoughts.append(text[position:end])
            start = position = end + len(closing)
        elif tag[0] in THINKING_TAGS and not thoughts:  # some models leave the opening tag out
            thoughts.append(before)
            start = position
    return Parts(_joined(thoughts), "".join([*said, text[start:]]).lstrip()) if thoughts else Parts(None, text)


def _joined(thoughts: list[str]) -> str:
    return "\n".join(filter(None, map(str.strip, thoughts)))
