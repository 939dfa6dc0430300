"""The table of routes, and those that only report."""

import json
from collections.abc import Callable
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from inference.embedded.api import control, generation
from inference.embedded.api.protocol import ApiError, json_response
from inference.embedded.api.service import Service


def build_app(service: Service) -> Starlette:
    routes = [
        ("POST", "/v1/chat/completions", generation.chat),
        ("POST", "/v1/completions", generation.completions),
        ("POST", "/tokenize", generation.tokenize),
        ("POST", "/detokenize", generation.detokenize),
        ("GET", "/health", _health),
        ("GET", "/v1/models", _models),
        ("GET", "/metrics", _metrics),
        ("POST", "/pause", control.pause),
        ("POST", "/resume", control.resume),
        ("GET", "/is_paused", control.is_paused),
        ("POST", "/collective_rpc", control.collective_rpc),
        ("POST", "/update_weight_version", control.update_weight_version),
        ("GET", "/weight_info", control.weight_info),
        ("POST", "/weight_checker", control.weight_checker),
        ("POST", "/adapter_checksums", control.adapter_checksums),
        ("POST", "/prefetch_weights", control.prefetch),
        ("POST", "/stage_weights", control.stage_weights),
        ("POST", "/v1/load_lora_adapter", control.load_adapter),
        ("POST", "/v1/unload_lora_adapter", control.unload_adapter),
    ]
    return Starlette(
        routes=[Route(path, partial(handler, service), methods=[method]) for method, path, handler in routes],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _refuse),
    )


def shedding_load(app: ASGIApp, lacks_files: Callable[[], bool]) -> ASGIApp:
    """Turns calls away, and hangs up on them, before their connections take the last files that may be open."""

    async def shed(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["path"].endswith("/completions") and lacks_files():
            error = ApiError("The server has too many connections. Try again later, or raise its `ulimit -n`.", 503)
            answer = response = json_response(error.body, error.status)
            response.headers["Connection"] = "close"
        await answer(scope, receive, send)

    return shed


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {http.method} {http.scope['path']}", error.status_code)
    if isinstance(error, ApiError):
        return json_response(error.body, error.status)
    return Response()  # to a client that has hung up


async def _health(service: Service, http: Request) -> Response:
    service.check_engine()
    return Response()


async def _models(service: Service, http: Request) -> Response:
    base = service.model_name
    models = [(base, base, None), *((name, adapter.path, base) for name, adapter in service.adapters.copy().items())]
    shared = {"object": "model", "created": 0, "owned_by": "inflight-rl", "max_model_len": service.prompter.max_seq_len}
    data = [{"id": name, "root": root, "parent": parent, **shared} for name, root, parent in models]
    return json_response({"object": "list", "data": data})


async def _metrics(service: Service, http: Request) -> Response:
    engine, scheduler = service.engine, service.engine.scheduler
    values = {
        "vllm:num_requests_running": len(scheduler.running),
        "vllm:num_requests_waiting": len(scheduler.waiting),
        "vllm:kv_cache_usage_perc": 1 - scheduler.cache.room / scheduler.cache.capacity,
        "vllm:num_preemptions_total": scheduler.preemptions,
        "vllm:generation_tokens_total": engine.sampled_tokens,
        "inflight:computed_tokens_total": engine.computed_tokens,
    }
    labels = f'{{engine="0",model_name={json.dumps(service.model_name, ensure_ascii=False)}}}'
    return PlainTextResponse("".join(f"{name}{labels} {float(value)}\n" for name, value in values.items()))
