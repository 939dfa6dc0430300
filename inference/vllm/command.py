"""From the config to the words and variables of `vllm serve`."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

from contracts.config import Config
from contracts.limits import MOST_TOP_LOGPROBS
from inference import guard
from inference.seed import server_seed
from inference.vllm.flags import check_flags
from inference.vllm.installation import Installation
from inference.vllm.model_files import guess_tool_parser
from inflight_common.errors import ConfigError
from inflight_common.host.gpus import visible_gpus
from inflight_common.runtime.process import python_command

_CPU_KV_CACHE_GIB = 1.0  # left to itself, vLLM takes 92% of the machine's memory
# Compiling for a CPU takes minutes, and a prompt shorter than a block, by default 128 tokens, is never shared.
_CPU_DEFAULTS = ["--enforce-eager", "--block-size=32"]
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
_NO_SHARE = 0.01  # vLLM wants its share free at its start, even when the KV cache's size is given
_LONGEST_WAIT_S = 2_000_000  # vLLM counts some in 32 bits of milliseconds
_UNSET = {
    # These would replace our key, override the cache's size, or start a front end that loads no middleware.
    "VLLM_API_KEY",
    "VLLM_CPU_KVCACHE_SPACE",
    "VLLM_USE_RUST_FRONTEND",
    # These would serve other weights, route tokens to other experts, or quantise.
    "VLLM_MODEL_REDIRECT_PATH",
    "VLLM_TEST_FORCE_LOAD_FORMAT",
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
    "VLLM_DEEPEPLL_NVFP4_DISPATCH",
    "VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG",
    "VLLM_ROCM_FP8_MFMA_PAGE_ATTN",
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
    "VLLM_ROCM_USE_AITER_FP4BMM",
    "VLLM_ROCM_USE_AITER_FP8BMM",
}
_GRAMMAR_PARSERS = ("cohere_command3", "cohere_command4")  # with tools they sample under a grammar, whatever is set
# Files of ours that vLLM imports, under these names. With our whole environment on its path it would find our torch.
EXTENSIONS = {
    "inflight_guard": Path(guard.__file__),
    "inflight_extension": Path(__file__).parents[1] / "extension.py",
    "inflight_cpu_worker": Path(__file__).with_name("cpu_worker.py"),
}


@dataclass(frozen=True)
class Command:
    words: list[str]
    environment: dict[str, str]


def build_command(config: Config, vllm: Installation) -> Command:
    settings = config.inference.vllm
    check_flags(settings.args)
    if vllm.sampling_plugins:
        raise ConfigError(
            f"vLLM would load the logits processors of {', '.join(vllm.sampling_plugins)}, which may change sampling "
            "in a way that the trainer can't see. Uninstall that, or name another environment in inference.vllm.python."
        )
    dtype = config.inference.dtype
    kv_cache_gib = config.inference.kv_cache_gib or (_CPU_KV_CACHE_GIB if vllm.on_cpu else None)
    has_no_share = kv_cache_gib and not vllm.on_cpu and "gpu_memory_utilization" not in settings.model_fields_set
    flags = {
        "--served-model-name": config.model.name,
        "--host": config.inference.host,
        "--port": config.inference.port,
        "--dtype": ("float32" if vllm.on_cpu else "bfloat16") if dtype == "auto" else dtype,
        "--max-model-len": config.model.max_seq_len,
        "--chat-template": config.model.chat_template and Path(config.model.chat_template).absolute(),
        "--mm-processor-kwargs": json.dumps(config.model.image_options) if config.model.image_options else None,
        "--logprobs-mode": "processed_logprobs",  # with the temperature, as the trainer computes them
        "--max-logprobs": MOST_TOP_LOGPROBS,
        "--seed": server_seed(config),
        "--tensor-parallel-size": settings.tensor_parallel_size,
        "--data-parallel-size": _data_parallel_size(config, vllm),
        "--gpu-memory-utilization": _NO_SHARE if has_no_share else settings.gpu_memory_utilization,
        "--kv-cache-memory-bytes": kv_cache_gib and int(kv_cache_gib * 2**30),
        "--scheduling-policy": "priority",  # the probe after a reload goes first, and all else in order of arrival
        **_parser_flags(config),
        **_deadline_flags(config, vllm),
        "--worker-extension-cls": "inflight_extension.Worker",
        "--worker-cls": "inflight_cpu_worker.Worker" if vllm.on_cpu and vllm.is_before((0, 35)) else None,
    }
    words = [
        *(f"{flag}={value}" for flag, value in flags.items() if value is not None),
        "--enable-auto-tool-choice",
        "--disable-uvicorn-access-log",
        *(_CPU_DEFAULTS if vllm.on_cpu else []),
        *_lora_words(config),
        *(["--enable-return-routed-experts"] if config.trainer.router_replay else []),
        "--middleware=inflight_extension.Routes",
        *settings.args,
        "--middleware=inflight_guard.Guard",  # the last is the outermost
    ]
    command = python_command("vllm.entrypoints.cli.main", "serve", config.model.name, *words, python=vllm.python)
    return Command(command, _environment(config, vllm))


def _parser_flags(config: Config) -> dict[str, str | None]:
    settings = config.inference.vllm
    tools = guess_tool_parser(config.model) if settings.tool_call_parser == "auto" else settings.tool_call_parser
    parsers = {"tool_call_parser": tools, "reasoning_parser": settings.reasoning_parser}
    for key, parser in parsers.items():
        if parser in _GRAMMAR_PARSERS:
            raise ConfigError(
                f"inference.vllm.{key}: {parser} samples under a grammar, so the log-probabilities would not be the "
                "policy's. Choose another parser."
            )
    # With Mistral's own tokenizer, its parsers put every request under a grammar.
    tokenizer_mode = "hf" if "mistral" in parsers.values() else None
    return {
        "--tool-call-parser": tools,
        "--reasoning-parser": settings.reasoning_parser,
        "--tokenizer-mode": tokenizer_mode,
    }


def _deadline_flags(config: Config, vllm: Installation) -> dict[str, int | None]:
    """One of vLLM's processes may wait for another for as long as a start or a reload takes."""
    start_s = _seconds(config.inference.start_timeout_s)
    longest_s = max(start_s, _seconds(config.inference.reload_timeout_s))
    return {
        "--distributed-timeout-seconds": longest_s,
        "--cpu-distributed-timeout-seconds": longest_s,
        "--data-parallel-coordinator-startup-timeout-seconds": None if vllm.is_before((0, 35)) else start_s,
    }


def _seconds(timeout_s: float) -> int:
    return math.ceil(min(timeout_s, _LONGEST_WAIT_S))


def _data_parallel_size(config: Config, vllm: Installation) -> int:
    settings = config.inference.vllm
    if vllm.on_cpu:
        return settings.data_parallel_size or 1
    gpus, tensor = len(visible_gpus()), settings.tensor_parallel_size
    copies = settings.data_parallel_size or max(1, gpus // tensor)
    spans_nodes = any(word.startswith(("--nnodes", "--data-parallel-size-local")) for word in settings.args)
    if copies * tensor > gpus and not spans_nodes:
        raise ConfigError(
            f"inference.vllm: data_parallel_size {copies} times tensor_parallel_size {tensor} needs "
            f"{copies * tensor} GPUs, and the server has {gpus}. Lower one of them, or give it more GPUs."
        )
    return copies


def _lora_words(config: Config) -> list[str]:
    lora = config.trainer.lora
    if lora is None:
        return []
    if lora.rank > _LORA_RANKS[-1]:
        raise ConfigError(f"trainer.lora.rank: vLLM serves ranks up to {_LORA_RANKS[-1]}. Lower it.")
    rank = min(rank for rank in _LORA_RANKS if rank >= lora.rank)
    # vLLM loads adapters at run time only with a single API process.
    return ["--enable-lora", f"--max-lora-rank={rank}", "--api-server-count=1"]


def _environment(config: Config, vllm: Installation) -> dict[str, str]:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",  # closing an idle connection races with the client's next request
    }
    fixed = {
        "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause and reload
        # Under a grammar, the log-probabilities are not the policy's.
        "VLLM_ENFORCE_STRICT_TOOL_CALLING": "0",
        "VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT": "0",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(_seconds(config.inference.start_timeout_s)),
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(_seconds(config.cluster.heartbeat_timeout_s)),
        "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": str(_seconds(config.orchestrator.rollout_timeout_s)),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if config.trainer.lora else "0",
        # vLLM runs tools of its own environment, such as ninja, which nobody has activated.
        "PATH": os.pathsep.join([str(Path(vllm.python).parent), os.environ.get("PATH", os.defpath)]),
    }
    if vllm.on_cpu:
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # the trainer shares these cores
        fixed["OMP_NUM_THREADS"] = str(config.inference.cpu_threads or max(1, (os.cpu_count() or 1) // 2))
    return {**defaults, **{name: value for name, value in os.environ.items() if name not in _UNSET}, **fixed}
