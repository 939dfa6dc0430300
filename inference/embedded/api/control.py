"""The routes that pause the engine and change its weights."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from inference.embedded.api.protocol import ApiError, json_response, parse, read_fields
from inference.embedded.api.service import Service
from inference.embedded.model.lora import read_adapter
from inference.embedded.model.weights import reload_weights
from inference.extension import checksums, prefetch_weights
from inference.staging import stage
from inflight_common.errors import RunError
from inflight_common.runtime.waiting import Wait

Name = Annotated[str, Meta(min_length=1, max_length=4096)]

_MAX_ADAPTERS = 8
_DRAIN_S = 3600


class _ReloadArguments(Struct, forbid_unknown_fields=True):
    weights_path: Name


class _Rpc(Struct):
    method: Literal["reload_weights"]
    kwargs: _ReloadArguments


class _Version(Struct):
    new_version: Name


class _Check(Struct):
    action: Literal["checksum", "compare", "reset"]
    baseline: dict[str, str] | None = None


class _AdapterName(Struct):
    lora_name: Name


class _AdapterSource(_AdapterName):
    lora_path: Name
    load_inplace: bool = False


async def pause(service: Service, http: Request) -> Response:
    mode, clear_cache = http.query_params.get("mode", "abort"), http.query_params.get("clear_cache", "true").lower()
    if mode not in ("abort", "wait", "keep") or clear_cache not in ("true", "false", "1", "0"):
        raise ApiError("`mode` must be abort, wait or keep, and `clear_cache` true or false.")
    engine = service.engine
    if mode != "keep":
        service.refusal = service.refusal or "The server is paused."
    if mode == "wait" and not engine.paused:
        try:
            await Wait("running requests to end", _DRAIN_S, "Pause with mode=keep.").until(lambda: not service.jobs)
        except RunError as error:
            raise ApiError(str(error), 503) from None

    def act() -> None:
        engine.paused = True
        if mode == "abort":
            engine.abort_all()
        if clear_cache in ("true", "1"):
            engine.scheduler.forget_cache(recompute=True)

    await service.command(act)
    return json_response({"status": "paused"})


async def resume(service: Service, http: Request) -> Response:
    await service.command(lambda: setattr(service.engine, "paused", False))
    service.refusal = None
    return json_response({"status": "resumed"})


async def is_paused(service: Service, http: Request) -> Response:
    return json_response({"is_paused": service.engine.paused})


async def collective_rpc(service: Service, http: Request) -> Response:
    path = parse(await read_fields(http), _Rpc).kwargs.weights_path
    if path != service.model_name and not os.path.isdir(path):  # noqa: PTH112 (Path raises on overlong names)
        raise ApiError(f"There is no folder {path} on the server's machine.", param="weights_path")

    def act() -> None:
        reload_weights(service.engine.runner.model, path)
        service.engine.weights_changed()

    await service.command(act)
    return json_response({"results": [None]})


async def update_weight_version(service: Service, http: Request) -> Response:
    version = parse(await read_fields(http), _Version).new_version
    await service.command(lambda: setattr(service.engine, "version", version))
    return json_response({"success": True, "new_version": version})


async def weight_info(service: Service, http: Request) -> Response:
    service.check_engine()  # the orchestrator's health check between two reloads
    return json_response({"weight_version": service.engine.version})


async def prefetch(service: Service, http: Request) -> Response:
    await prefetch_weights(parse(await read_fields(http), _ReloadArguments).weights_path)
    return json_response({"status": "prefetched"})


async def stage_weights(service: Service, http: Request) -> Response:
    published = Path(parse(await read_fields(http), _ReloadArguments).weights_path)
    try:
        return json_response({"weights_path": str(await asyncio.to_thread(stage, published, service.scratch))})
    except RunError as error:
        raise ApiError(str(error), 500) from None


async def weight_checker(service: Service, http: Request) -> Response:
    request, model = parse(await read_fields(http), _Check), service.engine.runner.model
    if request.action == "reset":
        await service.command(lambda: [weight.zero_() for weight in model.parameters()])
        return json_response({"status": "reset"})
    if request.action == "compare" and request.baseline is None:
        raise ApiError("To compare, give the earlier checksums as `baseline`.", param="baseline")
    live = await service.command(lambda: checksums(model.named_parameters()))
    if request.action == "checksum":
        return json_response({"checksums": live})
    mismatches = sorted({name for name, _ in live.items() ^ (request.baseline or {}).items()})
    return json_response({"match": not mismatches, "mismatches": mismatches})


async def adapter_checksums(service: Service, http: Request) -> Response:
    def act() -> dict[str, str]:
        return checksums(
            (f"{name}:{layer}.{side}", tensor)
            for name, adapter in service.adapters.items()
            for layer, module in service.engine.runner.model.named_modules()
            if module in adapter.layers
            for side, tensor in adapter.layers[module]._asdict().items()
        )

    return json_response({"checksums": await service.command(act)})


async def load_adapter(service: Service, http: Request) -> Response:
    request = parse(await read_fields(http), _AdapterSource)
    name = request.lora_name

    def act() -> None:
        loaded = service.adapters.get(name)
        if name == service.model_name:
            raise ApiError(f"`{name}` is the base model's name. Give the adapter another.")
        if loaded and not request.load_inplace:
            raise ApiError(f"The adapter `{name}` has already been loaded. Set `load_inplace` to replace it.")
        if not loaded and len(service.adapters) >= _MAX_ADAPTERS:
            raise ApiError(f"{_MAX_ADAPTERS} adapters are loaded already. Unload one.")
        adapter = read_adapter(service.engine.runner.model, request.lora_path)
        if loaded:
            loaded.path, loaded.layers = adapter.path, adapter.layers
            service.engine.weights_changed()
        else:
            service.adapters[name] = adapter

    await service.command(act)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


async def unload_adapter(service: Service, http: Request) -> Response:
    name = parse(await read_fields(http), _AdapterName).lora_name
    if not await service.command(lambda: service.adapters.pop(name, None)):
        raise ApiError(f"The adapter `{name}` cannot be found.", 404)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
