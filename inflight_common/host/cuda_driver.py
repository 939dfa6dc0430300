"""The NVIDIA driver that a build of torch needs. With an older one, torch sees no GPU and would use the CPU."""

from inflight_common.errors import ConfigError
from inflight_common.host.gpus import visible_gpus

DRIVER_ADVICE = (
    "Builds for CUDA 13, which PyPI's torch and vLLM are, need NVIDIA driver 580 or later, and builds for CUDA 12 "
    "need 525. `nvidia-smi` shows yours. Upgrade it, or install builds for its CUDA version."
)


def check_driver(built_for: str | None, is_available: bool) -> None:
    """Takes `torch.version.cuda` and `torch.cuda.is_available()`."""
    if built_for and not is_available and visible_gpus():
        raise ConfigError(
            f"a GPU is visible, but torch, built for CUDA {built_for}, can't use it. {DRIVER_ADVICE} "
            'To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
        )
