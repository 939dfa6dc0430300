"""The routes that generate, and those between text and token ids."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from inference.embedded.api.protocol import (
    MAX_CHOICES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    json_response,
    parse,
    read_fields,
)
from inference.embedded.api.replies import ChatBuilder, CompletionBuilder, ReplyBuilder
from inference.embedded.api.service import Job, Service
from inference.embedded.engine.sampling import Distribution
from inference.embedded.engine.sequence import SamplingParams, Sequence
from inflight_models.sight import Picture, Sight


async def chat(service: Service, http: Request) -> ASGIApp:
    request = parse(await read_fields(http), ChatRequest)
    if request.top_logprobs and not request.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    request.max_tokens = request.max_completion_tokens or request.max_tokens
    if request.calls_tools:
        request.skip_special_tokens = False  # the tags may be special tokens
    text, pictures = await _rendered(service, request)
    prompts = await _prompts(service, request, text)
    job = _job(service, request, prompts, request.top_logprobs, service.images.sight(prompts[0], pictures))
    return _responder(service, job, ChatBuilder(service, request, job.sequences, text), request.stream)


async def completions(service: Service, http: Request) -> ASGIApp:
    request = parse(await read_fields(http), CompletionRequest)
    job = _job(service, request, await _prompts(service, request, request.prompt), request.logprobs or 0)
    return _responder(service, job, CompletionBuilder(service, request, job.sequences), request.stream)


async def tokenize(service: Service, http: Request) -> Response:
    fields = await read_fields(http)
    spelled = fields.pop("return_token_strs", False)
    request = parse(fields, ChatRequest) if "messages" in fields else parse(fields, CompletionRequest)
    service.adapter_for(request.model)
    text = (await _rendered(service, request))[0] if isinstance(request, ChatRequest) else request.prompt
    if not isinstance(text, str):
        raise ApiError("`prompt` must be a string.", param="prompt")
    [ids] = await _prompts(service, request, text)
    spellings = [service.prompter.tokenizer.id_to_token(token) for token in ids] if spelled else None
    return json_response(
        {"count": len(ids), "max_model_len": service.prompter.max_seq_len, "tokens": ids, "token_strs": spellings}
    )


async def detokenize(service: Service, http: Request) -> Response:
    request = parse(await read_fields(http), DetokenizeRequest)
    service.adapter_for(request.model)
    return json_response({"prompt": service.prompter.tokenizer.decode(request.tokens, skip_special_tokens=False)})


async def _rendered(service: Service, request: ChatRequest) -> tuple[str, list[Picture]]:
    urls = [url for message in request.messages for url in message.images]
    return await service.images.expand(partial(service.prompter.render, request), urls)


async def _prompts(service: Service, request: ChatRequest | CompletionRequest, given: Any) -> list[list[int]]:
    prompts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    if any(isinstance(prompt, int) for prompt in prompts):
        raise ApiError("`prompt` must be a text, a list of token ids, or a list of those.", param="prompt")
    if len(prompts) * request.n > MAX_CHOICES:
        raise ApiError(f"A request may ask for up to {MAX_CHOICES} completions.", param="n")
    return [
        await service.prompter.encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
        for prompt in prompts
    ]


def _job(
    service: Service,
    request: ChatRequest | CompletionRequest,
    prompts: list[list[int]],
    top: int,
    sight: Sight | None = None,
) -> Job:
    _check(service, request, prompts)
    job = Job()
    for prompt in prompts:
        room = service.prompter.max_seq_len - len(prompt)
        settings = SamplingParams(
            max_tokens=min(request.max_tokens or room, room),
            min_tokens=request.min_tokens,
            distribution=Distribution(
                request.temperature, max(request.top_k, 0), request.top_p, tuple(request.logit_bias.items())
            ),
            stop_ids=frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else service.eos_ids),
            stop_strings=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop),
            keep_stop_text=request.include_stop_str_in_output,
            skip_special_tokens=request.skip_special_tokens,
            top_logprobs=top,
            prompt_logprobs=request.prompt_logprobs,
            salt=request.cache_salt,
            adapter=service.adapter_for(request.model),
            stream=request.stream,
            priority=request.priority,
        )
        for index in range(request.n):
            seed = service.seeds.getrandbits(64) if request.seed is None else request.seed + index
            tokenizer, experts = service.prompter.tokenizer, service.engine.runner.experts
            job.sequences.append(
                Sequence(prompt, settings, tokenizer, job.notify, seed, sight=sight, expert_cache=experts)
            )
    return job


def _check(service: Service, request: ChatRequest | CompletionRequest, prompts: list[list[int]]) -> None:
    limit, vocabulary_size = service.prompter.max_seq_len, service.engine.runner.vocabulary_size
    if request.max_tokens and request.max_tokens > limit:
        message = f"max_tokens={request.max_tokens} cannot be greater than max_model_len={limit}. Ask for fewer tokens."
        raise ApiError(message, param="max_tokens")
    if request.min_tokens > (request.max_tokens or limit):
        raise ApiError("`min_tokens` can't be greater than `max_tokens`.", param="min_tokens")
    if request.stream and request.prompt_logprobs is not None:
        raise ApiError("`prompt_logprobs` can't be streamed.", param="prompt_logprobs")
    for prompt in prompts:
        if not prompt:
            raise ApiError("The prompt is empty.", param="prompt")
        if len(prompt) >= limit:
            raise service.prompter.overlong(f"{len(prompt)} input tokens", "input_tokens")
    largest = max(*map(max, prompts), *request.stop_token_ids, *request.logit_bias, 0)
    if largest >= vocabulary_size:
        raise ApiError(f"Token id {largest} is out of vocabulary: the model has {vocabulary_size} tokens.")


def _responder(service: Service, job: Job, reply: ReplyBuilder, stream: bool) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with service.running(job, receive):
            if stream:
                await _stream(job, reply, send)
            else:
                while not job.finished:
                    await job.change()
                await json_response(reply.whole())(scope, receive, send)

    return respond


async def _stream(job: Job, reply: ReplyBuilder, send: Send) -> None:
    async def send_events(chunks: Iterable[object]) -> None:
        body = b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
        await send({"type": "http.response.body", "body": body, "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    await send_events(reply.opening_chunks())
    try:
        finished = False
        while not finished:
            await job.change()
            finished = job.finished  # read first: the engine may go on while the chunks are built
            await send_events(reply.new_chunks())
        await send_events(reply.closing_chunks())
    except ApiError as error:
        await send_events([error.body])
    except ClientDisconnect:
        return
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
