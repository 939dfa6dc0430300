"""What an agent protocol is, and what their translations share. `routes.PROTOCOLS` lists them."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import msgspec

from contracts import limits
from contracts.records import Message
from inflight_common.images import part_url
from orchestrator.worker.envs.interface import Policy, Reply

Json = dict[str, Any]
T = TypeVar("T")
TOO_LONG = "context_length_exceeded"


class RequestError(ValueError):
    """A request that is malformed, or asks for what is not served."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Refusal(NamedTuple):
    """An error, before a protocol words it."""

    status: int
    code: str
    message: str

    @property
    def is_too_long(self) -> bool:
        return self.code == TOO_LONG


class CallRequest(msgspec.Struct, frozen=True, kw_only=True):
    """One call to the policy, whichever protocol asked for it."""

    messages: Sequence[Message] = ()
    prompt: str | list[int] | None = None  # in place of the messages, and continued with no chat template
    tools: Sequence[Json] = ()
    stop: str | Sequence[str] = ()


class AgentProtocol(ABC):
    """Translates one request into calls, and their replies back. It makes no call itself, and knows no HTTP."""

    def __init__(self, policy: Policy, body: Json) -> None:
        self.policy, self.body = policy, body

    @abstractmethod
    def calls(self) -> list[CallRequest]:
        """Asked first. Raises `RequestError` for what can't be served."""

    @abstractmethod
    def response(self, replies: Sequence[Reply]) -> Json:
        """`replies` are in the order of `calls`."""

    @abstractmethod
    def events(self, response: Json) -> Iterator[Json | str]:
        """The whole response as server-sent events. One that has a `type` is named by it."""

    def keep_alive(self) -> Iterator[Json]:
        """Events for a stream whose reply is slow to come. With none, a comment is sent."""
        yield from ()

    def failure_event(self, refusal: Refusal) -> Json:
        """For a stream that has begun."""
        return self.error(refusal)

    @staticmethod
    def error(refusal: Refusal) -> Json:
        fields = {"message": refusal.message, "type": "invalid_request_error", "param": None, "code": refusal.code}
        return {"error": fields}


def decode(body: bytes) -> Json:
    try:
        request = msgspec.json.decode(body, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The request's body must be a JSON object: {error}") from None
    except RecursionError:
        raise RequestError(f"The request {limits.too_deep(limits.in_force.nesting)}") from None
    # Few brackets can't nest deeply, which spares most requests the walk.
    if body.count(b"[") + body.count(b"{") > limits.in_force.nesting and (
        excess := limits.in_force.depth_excess(request)
    ):
        raise RequestError(f"The request {excess}")
    return request


def parse(body: Json, kind: type[T]) -> T:
    try:
        return msgspec.convert({name: value for name, value in body.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def arguments_of(function: Json) -> Json:
    """Of a call that the model made. Those that are no JSON object count as none, which the tool then tells it."""
    try:
        return msgspec.json.decode(function["arguments"], type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def text_of(content: Any) -> str:
    """Of a string, or of a list of parts."""
    if isinstance(content, dict):
        raise RequestError("A message's content must be a text, or a list of parts.")
    if not isinstance(content, list):
        return str(content or "")
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("Only text and images can be trained on. Remove the audio and files from the messages.")
    return "\n".join(map(str, texts))


def content_of(content: Any) -> str | list[Json]:
    """One text, unless it has images."""
    urls = list(map(_image_url, content)) if isinstance(content, list) else []
    if not any(urls):
        return text_of(content)
    if not all(url.startswith("data:") for url in urls if url):
        raise RequestError("An image must be a data URL, since nothing is fetched. Send its bytes, in base64.")
    return [
        {"type": "image_url", "image_url": {"url": url}} if url else {"type": "text", "text": text_of([part])}
        for part, url in zip(content, urls, strict=True)
    ]


def _image_url(part: Any) -> str | None:
    is_responses = isinstance(part, dict) and part.get("type") == "input_image"
    return part_url({**part, "type": "image_url"} if is_responses else part)


def plain_message(message: Json) -> Message:
    """In the form that every chat template knows."""
    plain = {name: value for name, value in message.items() if value not in (None, [])}
    if not isinstance(role := message.get("role"), str):
        raise RequestError('Each message needs a role, such as "user".')
    return plain | {"role": "system" if role == "developer" else role, "content": content_of(message.get("content"))}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Many templates refuse a second. Those at the start are joined, and a later one stays where it is, as a user's."""
    opening = list(takewhile(lambda each: each["role"] == "system", messages))
    joined = [{"role": "system", "content": "\n\n".join(text_of(each["content"]) for each in opening)}]
    rest = [{**each, "role": "user"} if each["role"] == "system" else each for each in messages[len(opening) :]]
    return (joined if len(opening) > 1 else opening) + rest
