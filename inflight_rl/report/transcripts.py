"""A group as the page shows it: plain text of bounded length, with what its rollouts share said once."""

import string
from collections.abc import Callable

from msgspec import Struct

from contracts.records import EncodedGroup, Message, Rollout
from inflight_common.secrets import redact_transcript
from inflight_rl.data.messages import as_text, content_text, tool_calls
from inflight_rl.report.thumbnails import Thumbnails

MAX_CHARACTERS = 24_000  # of one transcript
MAX_TURNS = 120
_LEAST_CHARACTERS = 200  # that a long text keeps
_OF_A_WORD = f"{string.ascii_letters}{string.digits}-_"


class Turn(Struct, omit_defaults=True):
    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = []  # tool and arguments
    images: list[int] = []  # places in its group's


class ShownRollout(Struct):
    summary: Rollout
    turns: list[Turn]  # after the group's prompt
    suspect: bool = False


class ShownGroup(Struct):
    step: int
    env: str
    group_id: int
    example_id: str  # JavaScript would round a large number
    weights: dict[str, float]
    prompt: list[Turn]
    answer: str | None  # the reference
    rollouts: list[ShownRollout]
    demonstration: bool = False
    images: list[str] = []  # data URLs


def shown_group(step: int, encoded: EncodedGroup) -> ShownGroup:
    group, body = encoded.group, encoded.decode_body()
    transcripts = [body.messages(index) for index in range(len(group.rollouts))]
    shared = 0
    for first, *others in zip(*transcripts, strict=False):
        if first.get("role") == "assistant" or any(other != first for other in others):
            break
        shared += 1
    thumbnails = Thumbnails()
    prompt = _turns(transcripts[0][:shared], thumbnails)
    rollouts = [
        ShownRollout(rollout, _turns(messages[shared:], thumbnails))
        for rollout, messages in zip(group.rollouts, transcripts, strict=True)
    ]
    ids = group.group_id, str(group.example_id)
    return ShownGroup(
        step,
        group.env,
        *ids,
        group.reward_weights,
        prompt,
        group.answer,
        rollouts,
        group.demonstration,
        thumbnails.urls,
    )


def reply(rollout: ShownRollout) -> str:
    """All that the model said and called, on one line."""
    said = [turn for turn in rollout.turns if turn.role == "assistant"]
    parts = [part for turn in said for part in (turn.text, *(" ".join(call) for call in turn.calls))]
    return " ".join(" ".join(parts).split())


def _turns(messages: list[Message], thumbnails: Thumbnails) -> list[Turn]:
    if (extra := len(messages) - MAX_TURNS) > 0:
        gap = {"role": "…", "content": f"[{extra:,} messages left out]"}
        messages = [*messages[: MAX_TURNS // 2], gap, *messages[-MAX_TURNS // 2 :]]
    turns = [
        Turn(
            as_text(message.get("role")),
            content_text(message.get("content")),
            as_text(message.get("reasoning_content") or message.get("reasoning")),
            tool_calls(message.get("tool_calls")),
            thumbnails.of(message.get("content")),
        )
        for message in messages
    ]
    lengths = [len(text) for turn in turns for text in _texts(turn)]
    most = MAX_CHARACTERS
    while most > _LEAST_CHARACTERS and sum(min(length, most) for length in lengths) > MAX_CHARACTERS:
        most = most * 3 // 4  # the longest texts give way first
    for turn in turns:
        _rewrite(turn, lambda text: _clipped(text, most))
    return turns


def _clipped(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    # Cut between words, since half a key would no longer be known for one.
    head, tail = text[: most // 2].rstrip(_OF_A_WORD), text[-most // 2 :].lstrip(_OF_A_WORD)
    return f"{head}\n[… {len(text) - len(head) - len(tail):,} characters left out …]\n{tail}"


def hide_secrets(group: ShownGroup) -> None:
    group.answer = group.answer and redact_transcript(group.answer)
    turns = [*group.prompt, *(turn for rollout in group.rollouts for turn in rollout.turns)]
    whole = "\n".join(text for turn in turns for text in _texts(turn))
    if redact_transcript(whole) != whole:  # rare, and one search is far quicker than one for each text
        for turn in turns:
            _rewrite(turn, redact_transcript)


def _texts(turn: Turn) -> list[str]:
    return [turn.text, turn.reasoning, *(text for call in turn.calls for text in call)]


def _rewrite(turn: Turn, change: Callable[[str], str]) -> None:
    turn.text, turn.reasoning = change(turn.text), change(turn.reasoning)
    turn.calls = [(change(name), change(arguments)) for name, arguments in turn.calls]
