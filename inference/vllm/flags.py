"""The flags that `inference.vllm.args` may not hold, each with its reason."""

import re
from collections.abc import Sequence

from contracts.errors import ConfigError

_SET_BY_KEY = {
    "--model --served-model-name --revision --tokenizer --tokenizer-revision": "model.name",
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
_HARMFUL = {
    "--logprobs-mode": "The trainer needs log-probabilities that include the temperature",
    "--generation-config --override-generation-config --logits-processors --masked-token-ids --watermark-config": (
        "It changes sampling in a way that the trainer can't see"
    ),
    "--quantization -q --quantization-config --hf-overrides --hf-config-path --disable-sliding-window": (
        "The server would run another model than the trainer"
    ),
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


def check_flags(words: Sequence[str]) -> None:
    if words and not words[0].startswith("-"):
        raise ConfigError(f'inference.vllm.args must start with a flag, as in ["--{words[0]}"].')
    for word in (word for word in words if re.match(r"--?[a-zA-Z]", word)):
        # vLLM also reads --flag_name, --flag=value, --flag.field and any unambiguous start of a name.
        flag = re.split(r"[=. ]", word)[0].replace("_", "-")
        abbreviates = flag.startswith("--") and flag not in _NO_ABBREVIATION and flag not in _REASONS
        for refused, reason in _REASONS.items():
            if refused == flag or (abbreviates and refused.startswith(flag)):
                raise ConfigError(f"inference.vllm.args can't hold {refused}. {reason}.")
        if " " in word.partition("=")[0]:
            raise ConfigError(f'inference.vllm.args: "{word}" is several words. Give each as an item of the list.')
