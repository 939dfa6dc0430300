"""The requests that the server takes, and its errors. A field that it would not act on is refused, never ignored."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from contracts.limits import MOST_TOP_LOGPROBS
from inflight_common.chat import Message, Tool

T = TypeVar("T")

MAX_CHOICES = 1024

TokenId = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=MOST_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]

# These say who asks, or how to file the request. They change no reply.
_HARMLESS = frozenset({"user", "metadata", "store", "request_id", "session_id", "service_tier", "prompt_cache_key"})
# These aren't implemented, and are taken only at the value at which they do nothing.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "min_p": 0,
    "best_of": 1,
    "watermarking": False,
    "echo": False,
    "use_beam_search": False,
    "include_reasoning": True,
    "spaces_between_special_tokens": True,
    "bad_words": [],
    "response_format": {"type": "text"},
}
_ERROR_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _ERROR_TYPES.get(status, "BadRequestError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False


class Generation(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    priority: int = 0  # lower goes first
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=64)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=128, pattern=r"\A[^@/\\\x00]*\Z")] | None = None


class CompletionRequest(Generation, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"  # forcing a call takes constrained decoding
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    return_prompt_text: bool = False

    @property
    def calls_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice == "auto"


class DetokenizeRequest(Struct, forbid_unknown_fields=True):
    tokens: list[Annotated[int, Meta(ge=0, lt=2**32)]]
    model: str | None = None


async def read_fields(request: Request) -> dict[str, Any]:
    """The body's fields, without those that ask for nothing. The guard has held it to `[limits]`."""
    try:
        fields = msgspec.json.decode(await request.body(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"The request's body must be a JSON object: {error}") from None
    return {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _HARMLESS and value != _NEUTRAL.get(name)
    }


def parse(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        if unknown := sorted(fields.keys() - {field.name for field in msgspec.structs.fields(kind)}):  # type: ignore[arg-type]
            raise ApiError(f"The embedded server doesn't implement `{unknown[0]}`.", param=unknown[0]) from None
        raise ApiError(str(error)) from None


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")
