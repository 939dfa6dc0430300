"""What a rollout's calls said, for reading and for rewards. Training uses the calls' ids instead."""

from collections.abc import Sequence

from contracts.records import Message


class Transcript:
    """A call that extends a conversation takes its place. Any other, parallel or rewritten, starts the next."""

    def __init__(self) -> None:
        self._conversations: list[list[Message]] = []

    def add(self, prompt: Sequence[Message], reply: Message) -> None:
        self._conversations = [each for each in self._conversations if not _extends(prompt, each)]
        self._conversations.append([*prompt, dict(reply)])

    def messages(self) -> list[Message]:
        return [message for conversation in self._conversations for message in conversation]


def _extends(prompt: Sequence[Message], conversation: list[Message]) -> bool:
    """Clients add and drop fields as they send a reply back, so only roles and texts are compared."""
    return len(prompt) >= len(conversation) and all(
        first.get("role") == second.get("role") and (first.get("content") or "") == (second.get("content") or "")
        for first, second in zip(prompt, conversation, strict=False)
    )
