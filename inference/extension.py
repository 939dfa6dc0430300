"""Routes that stock vLLM lacks, and the helpers behind them, which the embedded server shares.

vLLM loads a copy of this file, perhaps in another virtual environment, so it imports only what vLLM brings. `Routes` is
for its `--middleware`, and `Worker` for its `--worker-extension-cls`.
"""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

BUSY_FOLDER_VARIABLE = "INFLIGHT_BUSY_FOLDER"  # holds a file for each update under way
STAGING_VARIABLE = "INFLIGHT_STAGING"  # as JSON, the command that rebuilds patched weights
_UPDATE_ROUTES = {"/pause", "/collective_rpc", "/v1/load_lora_adapter", "/weight_checker", "/adapter_checksums"}
_READERS = 8


def checksums(tensors: Iterable[tuple[str, Any]], prefix: str = "dp0:pp0:pcp0:tp0:") -> dict[str, str]:
    """The SHA-256 of each tensor's bytes, named as by /weight_checker of vLLM 0.35."""
    import torch

    return {
        prefix + name: hashlib.sha256(
            tensor.detach().cpu().to_dense().flatten().view(torch.uint8).numpy().data
        ).hexdigest()
        for name, tensor in tensors
    }


async def prefetch_weights(folder: str) -> None:
    """Read the weights into this host's page cache, so that the reload, which pauses requests, waits for no disk."""

    def read_all() -> None:
        with suppress(OSError, ValueError), ThreadPoolExecutor(_READERS) as readers:  # the reload names any trouble
            for path in Path(folder).glob("*.safetensors"):
                readers.submit(shutil.copyfile, path, os.devnull)

    await asyncio.to_thread(read_all)


class Worker:
    """vLLM adds these methods to its own worker."""

    def inflight_weight_checksums(self: Any) -> dict[str, str]:
        return checksums(self.get_model().named_parameters(), f"dp0:rank{self.rank}:")

    def inflight_adapter_checksums(self: Any) -> dict[str, str]:
        """The buffers that the LoRA kernels read. They are no parameters, so /weight_checker leaves them out."""
        buffers = (
            (f"{layer}.{name}.{index}", tensor)
            for layer, module in self.get_model().named_modules()
            for name, value in vars(module).items()
            if name.endswith(("lora_a_stacked", "lora_b_stacked"))
            for index, tensor in enumerate(value)
        )
        return checksums(buffers, f"dp0:rank{self.rank}:")


class Routes:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._busy_folder = os.environ.get(BUSY_FOLDER_VARIABLE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The engine answers nothing during an update. The file tells whoever watches it that it is not frozen.
        marks = self._busy_folder and scope.get("path") in _UPDATE_ROUTES
        with tempfile.NamedTemporaryFile(dir=self._busy_folder) if marks else nullcontext():
            response = await _answer(Request(scope, receive)) if scope.get("method") == "POST" else None
            await (response or self._app)(scope, receive, send)


async def _answer(request: Request) -> Response | None:
    """None leaves the request to vLLM."""
    path, engine = request.scope["path"], request.app.state.engine_client
    if path in ("/prefetch_weights", "/stage_weights"):
        if not isinstance(folder := await _field(request, "weights_path"), str):
            return _refusal("`weights_path` must name a folder.")
        if path == "/stage_weights":
            return await _stage(folder)
        await prefetch_weights(folder)
        return JSONResponse({"status": "prefetched"})
    if path == "/adapter_checksums":
        return await _ask_workers(engine, "inflight_adapter_checksums")
    if path == "/weight_checker" and not hasattr(engine, "compute_weight_checksums"):
        if await _field(request, "action") != "checksum":
            return _refusal('Before vLLM 0.35, `action` must be "checksum".')
        return await _ask_workers(engine, "inflight_weight_checksums")
    return None


async def _stage(folder: str) -> Response:
    if STAGING_VARIABLE not in os.environ:
        return _refusal("vLLM was not started by `inference`.", 404)
    command = [*json.loads(os.environ[STAGING_VARIABLE]), folder]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, check=False)
    if done.returncode:
        return _refusal(done.stderr.strip().rpartition("error: ")[2], 500)
    return JSONResponse({"weights_path": done.stdout.strip()})


async def _ask_workers(engine: Any, method: str) -> Response:
    """Under data parallelism, vLLM passes on only the first copy's answers."""
    if engine.vllm_config.parallel_config.worker_extension_cls != f"{__name__}.Worker":
        return _refusal(f"vLLM was started without --worker-extension-cls {__name__}.Worker.", 404)
    workers = await engine.collective_rpc(method)
    return JSONResponse({"checksums": {name: digest for worker in workers for name, digest in worker.items()}})


async def _field(request: Request, name: str) -> object:
    with suppress(ValueError, AttributeError):
        return (await request.json()).get(name)
    return None


def _refusal(message: str, status: int = 400) -> Response:
    return JSONResponse({"error": {"message": message, "code": status}}, status)
