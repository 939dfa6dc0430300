"""The flags that `inference.vllm.args` may not hold, each with its reason."""

from collections.abc import Sequence

from contracts.config.vllm_args import Option, is_flag, options
from inflight_common.errors import ConfigError

_SET_BY_KEY = {
    "--model --served-model-name --revision --code-revision --tokenizer --tokenizer-revision": "model.name",
    "--max-model-len": "model.max_seq_len",
    "--chat-template": "model.chat_template",
    "--default-chat-template-kwargs": "orchestrator.sampling.chat_template_kwargs",
    "--seed": "seed",
    "--host": "inference.host",
    "--port": "inference.port",
    "--dtype": "inference.dtype",
    "--api-key": "inference.api_key_env",
    "--tensor-parallel-size -tp": "inference.vllm.tensor_parallel_size",
    "--data-parallel-size -dp": "inference.vllm.data_parallel_size",
    "--gpu-memory-utilization --device-memory-utilization": "inference.vllm.gpu_memory_utilization",
    "--kv-cache-memory-bytes": "inference.kv_cache_gib",
    "--tool-call-parser": "inference.vllm.tool_call_parser",
    "--reasoning-parser": "inference.vllm.reasoning_parser",
    "--enable-lora --no-enable-lora --max-lora-rank --lora-modules --lora-target-modules": "trainer.lora",
}
_SHAPES_SAMPLING = "It changes sampling in a way that the trainer can't see"
_ANOTHER_MODEL = "The server would run another model than the trainer"
_HARMFUL = {
    "--logprobs-mode": "The trainer needs log-probabilities that include the temperature",
    "--generation-config --override-generation-config --logits-processors --masked-token-ids --watermark-config "
    "--tool-strict-level --diffusion-config": _SHAPES_SAMPLING,
    "--quantization -q --quantization-config --hf-config-path --disable-sliding-window --model-class-overrides "
    "--default-mm-loras": _ANOTHER_MODEL,
    "--skip-tokenizer-init --tokens-only": "The server has to apply the chat template",
    "--config": "Flags in a file can't be checked, so list them here",
    "--grpc --grpc-port --data-parallel-multi-port-external-lb": "It opens a port that the run's key does not guard",
    "--uds --root-path --headless --ssl-keyfile --ssl-certfile": "The run reaches its server at http://host:port",
}
_REASONS = {
    **{flag: f"Set {key} instead" for flags, key in _SET_BY_KEY.items() for flag in flags.split()},
    **{flag: f"{reason}. Remove it" for flags, reason in _HARMFUL.items() for flag in flags.split()},
}
_NO_ABBREVIATION = {"--watermark"}  # flags in their own right, though a refused one starts with them

_UNQUANTISED = ("auto", "float32", "bfloat16", "float16")
_READS_THE_FOLDER = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
# Flags, or fields of their JSON, that are harmless only at some values.
_ALLOWED_VALUES: dict[str, tuple[tuple[object, ...], str]] = {
    "--kv-cache-dtype --mamba-cache-dtype --mamba-ssm-cache-dtype": (_UNQUANTISED, _ANOTHER_MODEL),
    "--attention-config.indexer_kv_dtype -ac.indexer_kv_dtype": ((*_UNQUANTISED, "bf16"), _ANOTHER_MODEL),
    "--attention-config.use_prefill_query_quantization -ac.use_prefill_query_quantization "
    "--attention-config.use_non_causal -ac.use_non_causal": ((False,), _ANOTHER_MODEL),
    "--load-format": (_READS_THE_FOLDER, "The server has to read the weights as the trainer publishes them"),
    "--config-format": (("auto", "hf"), _ANOTHER_MODEL),
    "--runner": (("auto", "generate"), _ANOTHER_MODEL),
    "--convert": (("auto", "none"), _ANOTHER_MODEL),
    "--speculative-config.rejection_sample_method -sc.rejection_sample_method": (
        ("standard", "block"),
        _SHAPES_SAMPLING,
    ),
}


def check_flags(words: Sequence[str]) -> None:
    if words and not words[0].startswith("-"):
        raise ConfigError(f'inference.vllm.args must start with a flag, as in ["--{words[0]}"].')
    for option in options(words):
        abbreviates = option.flag not in _NO_ABBREVIATION and option.flag not in _REASONS
        for refused, reason in _REASONS.items():
            if refused == option.flag or (abbreviates and option.means(refused)):
                raise ConfigError(f"inference.vllm.args can't hold {refused}. {reason}.")
        _check_value(option)
    for word in filter(is_flag, words):
        if " " in word.partition("=")[0]:
            raise ConfigError(f'inference.vllm.args: "{word}" is several words. Give each as an item of the list.')


def _check_value(option: Option) -> None:
    for names, (allowed, reason) in _ALLOWED_VALUES.items():
        for name in names.split():
            flag, _, field = name.partition(".")
            value = option.value
            if field:
                value = value.get(field, allowed[0]) if isinstance(value, dict) else allowed[0]
            if option.means(flag) and value not in allowed:
                raise ConfigError(
                    f"inference.vllm.args can't set {name} to {value!r}. {reason}. "
                    f"Remove it, or give one of: {', '.join(map(str, allowed))}."
                )
