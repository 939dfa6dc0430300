"""The server's process: the engine on the main thread, where signals arrive, and HTTP on a second one."""

import gc
import socket
import threading

import psutil
import torch
import uvicorn
from loguru import logger
from transformers.utils import logging as transformers_logging

from contracts.config import Config
from contracts.errors import ConfigError, RunError
from inference.embedded.api.app import build_app
from inference.embedded.api.prompts import Prompter
from inference.embedded.api.service import Service
from inference.embedded.engine.loop import Engine
from inference.embedded.engine.scheduler import MAX_RUNNING
from inference.embedded.model.runner import Runner
from inference.embedded.model.weights import load_model
from inference.guard import KeyGuard

_GIB = 2**30
_BACKLOG = 4096
_KEEP_ALIVE_S = 3600  # a client that reuses a connection just as we close it would see an error
_SHUTDOWN_S = 2


def run_server(config: Config, key: str) -> None:
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    torch.set_num_threads(config.inference.cpu_threads or max(_cores() // 2, 1))
    prompter = Prompter(config.model)
    engine = build_engine(config)
    service = Service(engine, prompter, config.model.name)
    host, port = config.inference.host, config.inference.port
    app = KeyGuard(build_app(service), key, host)
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", lifespan="off", backlog=_BACKLOG, timeout_keep_alive=_KEEP_ALIVE_S)
    )
    http = threading.Thread(target=server.run, args=([_listen(host, port)],), name="http", daemon=True)
    gc.freeze()  # or every full collection would walk all that torch and transformers import
    http.start()
    runner = engine.runner
    logger.info(
        "serving on {} in {}, with a KV cache of {} tokens", runner.device, runner.model.dtype, runner.cache_tokens
    )
    try:
        while http.is_alive():
            engine.turn()
        raise RunError("the HTTP server stopped by itself. Its own message is above.")
    finally:
        service.close()
        server.should_exit = True
        http.join(_SHUTDOWN_S)


def build_engine(config: Config) -> Engine:
    on_gpu = torch.cuda.is_available()
    dtype = config.inference.dtype
    if dtype == "auto":
        dtype = "bfloat16" if on_gpu else "float32"
    model = load_model(config.model.name, getattr(torch, dtype))
    try:
        runner = Runner(model.to("cuda" if on_gpu else "cpu"), config.model.max_seq_len)
        # A GPU may be shared with the trainer, which starts at the same time and needs far more.
        cache_bytes = torch.cuda.mem_get_info()[0] // 4 if on_gpu else _GIB
        longest = config.model.max_seq_len
        runner.reserve(min(max(cache_bytes // runner.bytes_per_token, longest), MAX_RUNNING * longest))
    except torch.OutOfMemoryError:
        raise RunError(
            f"{config.model.name} and its KV cache don't fit the GPU's free memory. "
            "Lower model.max_seq_len, or serve the model with vLLM on several GPUs."
        ) from None
    return Engine(runner)


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"can't listen on {host}:{port}: {error}. Choose another with --inference.port.") from None
