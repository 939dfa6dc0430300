"""What torch and transformers read as they are imported. The trainer and the embedded server may share one import."""

import os

_DEFAULTS = {
    "GOMP_SPINCOUNT": "3000",  # idle threads soon sleep, and leave their core to the other process
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages make it cheap to load weights, and to allocate gradients each step
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",  # a collective that times out ends its rank
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def torch_variables() -> dict[str, str]:
    """The user's own values win, but for the Hub's kernels: on CUDA, the server's would differ from the trainer's."""
    return {**{name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}, "USE_HUB_KERNELS": "0"}
