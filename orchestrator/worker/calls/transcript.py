"""What a rollout's calls said, for reading and for rewards. Training uses their ids instead."""

from collections.abc import Sequence

from contracts.records import Message
from orchestrator.worker.envs.interface import Reply


class Transcript:
    """A call that extends a conversation takes its place. Any other, parallel or rewritten, starts the next."""

    def __init__(self) -> None:
        self._conversations: list[list[Message]] = []
        self._ended: set[str] = set()  # the texts of replies that the model itself ended
        self._continued: set[tuple[str, str]] = set()  # each prefill, with the text that it grew into

    def split_prefill(self, messages: list[Message]) -> tuple[list[Message], str]:
        """The turns that are over, and the start of the reply if the last message is one."""
        if self._continued:  # a reply holds its prefill, which the caller may have kept as well
            messages = [
                message
                for message, following in zip(messages, [*messages[1:], {}], strict=False)
                if (_assistant_text(message), _assistant_text(following)) not in self._continued
            ]
        last = messages[-1] if len(messages) > 1 else {}
        text = _assistant_text(last)
        if text is None or text in self._ended or any(map(last.get, ("tool_calls", "reasoning", "reasoning_content"))):
            return messages, ""
        return messages[:-1], text

    def add(self, prompt: Sequence[Message], reply: Reply, ended: bool = False) -> None:
        if ended:
            self._ended.add(reply.text)
        if reply.prefill:
            self._continued.add((reply.prefill, reply.text))
        seen = [*prompt, {"role": "assistant", "content": reply.prefill}] if reply.prefill else prompt
        self._conversations = [each for each in self._conversations if not _extends(seen, each)]
        self._conversations.append([*prompt, dict(reply.message)])

    def messages(self) -> list[Message]:
        return [message for conversation in self._conversations for message in conversation]


def _assistant_text(message: Message) -> str | None:
    if message.get("role") != "assistant":
        return None
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _extends(prompt: Sequence[Message], conversation: list[Message]) -> bool:
    """Clients add and drop fields as they send a reply back, so only roles and texts are compared."""
    return len(prompt) >= len(conversation) and all(
        first.get("role") == second.get("role") and (first.get("content") or "") == (second.get("content") or "")
        for first, second in zip(prompt, conversation, strict=False)
    )
