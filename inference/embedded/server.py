"""The server's process: the engine on the main thread, where signals arrive, and HTTP on a second one."""

import gc
import threading

import psutil
import torch
import uvicorn
from loguru import logger
from transformers.utils import logging as transformers_logging

from contracts.config import Config
from inference.embedded.api.app import build_app, shedding_load
from inference.embedded.api.prompts import Prompter
from inference.embedded.api.service import Service
from inference.embedded.engine.loop import Engine
from inference.embedded.engine.scheduler import MAX_RUNNING
from inference.embedded.model.runner import Runner
from inference.embedded.model.weights import load_model
from inference.embedded.threads import FreeCores
from inference.guard import Guard, Rules
from inflight_common.errors import ConfigError, RunError
from inflight_common.host.allocator import keep_freed_memory
from inflight_common.host.cuda_driver import check_driver
from inflight_common.host.network import listen
from inflight_common.host.open_files import raise_open_file_limit
from inflight_common.runtime.doing import doing
from inflight_common.runtime.vitals import vitals

_GIB = 2**30
_BACKLOG = 4096
_OWN_FILES = 96  # kept free of calls, for logs, weights and the connections that bring updates
_KEEP_ALIVE_S = 3600  # a client that reuses a connection just as we close it would see an error
_SHUTDOWN_S = 2


def run_server(config: Config, key: str) -> None:
    check_driver(torch.version.cuda, torch.cuda.is_available())
    open_files = raise_open_file_limit()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change with every step
    free_cores = FreeCores(torch.get_num_threads())
    torch.set_num_threads(config.inference.cpu_threads or free_cores.threads())
    prompter = Prompter(config.model)
    engine = build_engine(config)
    service = Service(engine, prompter, config)
    host, port = config.inference.host, config.inference.port
    rules = Rules(key, host, config.limits.request_mib, config.limits.nesting)
    app = Guard(shedding_load(build_app(service), lambda: _lacks_files(server, open_files)), rules)
    server: uvicorn.Server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", lifespan="off", backlog=_BACKLOG, timeout_keep_alive=_KEEP_ALIVE_S)
    )
    http = threading.Thread(target=server.run, args=([listen(host, port)],), name="http", daemon=True)
    gc.freeze()  # or every full collection would walk all that torch and transformers import
    if engine.runner.device.type == "cpu":
        keep_freed_memory()
    http.start()
    runner, dtype = engine.runner, str(engine.runner.model.dtype).removeprefix("torch.")
    logger.info("serving on {} in {}, with a KV cache of {} tokens", runner.device, dtype, runner.cache_tokens)
    vitals.running()
    doing("")
    try:
        while http.is_alive():
            vitals.beat()
            if not config.inference.cpu_threads and (threads := free_cores.threads()) != torch.get_num_threads():
                torch.set_num_threads(threads)
            engine.turn()
        raise RunError("the HTTP server stopped by itself. Its own message is above.")
    finally:
        service.close()
        server.should_exit = True
        http.join(_SHUTDOWN_S)


def _lacks_files(server: uvicorn.Server, limit: int) -> bool:
    """A connection stays listed until the loop's next turn. Counting those that close would turn a whole burst away."""
    connections, room = server.server_state.connections, limit - _OWN_FILES
    return limit > 0 and len(connections) > room and sum(not each.transport.is_closing() for each in connections) > room


def build_engine(config: Config) -> Engine:
    on_gpu = torch.cuda.is_available()
    dtype = config.inference.dtype
    if dtype == "auto":
        dtype = "bfloat16" if on_gpu else "float32"
    model = load_model(config.model.name, getattr(torch, dtype))
    try:
        runner = Runner(model.to("cuda" if on_gpu else "cpu"), config.model.max_seq_len)
        runner.reserve(_cache_tokens(config, runner))
        if config.trainer.router_replay:
            runner.record_experts()
    except torch.OutOfMemoryError:
        raise RunError(
            f"{config.model.name} and its KV cache don't fit the GPU's free memory. "
            "Lower inference.kv_cache_gib, or serve the model with vLLM on several GPUs."
        ) from None
    return Engine(runner)


def _cache_tokens(config: Config, runner: Runner) -> int:
    longest, gib = config.model.max_seq_len, config.inference.kv_cache_gib
    if gib is None:
        # A GPU may be shared with the trainer, which starts at the same time and needs far more.
        size = torch.cuda.mem_get_info()[0] // 4 if runner.device.type == "cuda" else _GIB
        return min(max(size // runner.bytes_per_token, longest), MAX_RUNNING * longest)
    if (needed := longest * runner.bytes_per_token / _GIB) > gib:
        raise ConfigError(
            f"inference.kv_cache_gib is {gib:g}, and one sequence of model.max_seq_len = {longest} tokens needs "
            f"{needed:.3g}. Raise the first, or lower the second."
        )
    if runner.device.type == "cpu" and gib * _GIB > psutil.virtual_memory().total:
        raise ConfigError(f"inference.kv_cache_gib is {gib:g}, which is more than this machine's memory. Lower it.")
    return int(gib * _GIB / runner.bytes_per_token)
