"""Which back end to start, and why. It imports none of them, so `rl train` may ask too."""

from dataclasses import dataclass, field

from contracts.config import Config
from inference.vllm.installation import Installation, find_vllm
from inflight_common.errors import ConfigError
from inflight_common.extras import vllm_advice
from inflight_common.host.cuda_driver import DRIVER_ADVICE
from inflight_common.host.gpus import visible_gpus


@dataclass(frozen=True)
class BackendChoice:
    vllm: Installation | None  # None: the embedded server
    reason: str
    warnings: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"vLLM {self.vllm.version}" if self.vllm else "the embedded server"


def choose_backend(config: Config) -> BackendChoice:
    backend, python = config.inference.backend, config.inference.vllm.python
    if backend == "embedded":
        return _embedded(config, 'inference.backend is "embedded"')
    gpus = visible_gpus()
    if backend == "auto" and not gpus:
        return _embedded(config, "no GPU is visible")
    vllm = find_vllm(python)
    if vllm is None and python:
        raise ConfigError(
            f"inference.vllm.python: {python} has no vLLM. Install it there, or give another environment."
        )
    if backend == "auto":
        if vllm is None or vllm.on_cpu:
            raise ConfigError(
                f"a GPU is visible, but vLLM for GPUs is not installed. {vllm_advice()} {DRIVER_ADVICE} To do without "
                'vLLM, set inference.backend = "embedded": that server is much slower, and uses only one GPU.'
            )
        return _vllm(config, vllm, f"it is installed and {len(gpus)} GPU{' is' if len(gpus) == 1 else 's are'} visible")
    if vllm is None:
        raise ConfigError(f'inference.backend is "vllm", but vLLM is not installed. {vllm_advice()} {DRIVER_ADVICE}')
    if not vllm.on_cpu and not gpus:
        raise ConfigError(
            f"vLLM {vllm.version} of {vllm.python} is built for GPUs, and none is visible. "
            'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set inference.backend to "embedded".'
        )
    return _vllm(config, vllm, 'inference.backend is "vllm"')


def _vllm(config: Config, vllm: Installation, reason: str) -> BackendChoice:
    warnings = []
    if config.trainer.lora and vllm.is_before((0, 35)):
        warnings.append(
            f"vLLM {vllm.version} may read the adapter from disk for every token, and go on with an old adapter "
            "while a request from before the update runs. Upgrade to 0.35 to train with LoRA."
        )
    return BackendChoice(vllm, reason, warnings)


def _embedded(config: Config, reason: str) -> BackendChoice:
    read = {"python"} if config.inference.backend == "auto" else set()  # it is where "auto" looks for vLLM
    given = config.inference.vllm.model_dump(exclude_defaults=True, exclude=read)
    if ignored := ", ".join(f"inference.vllm.{key}" for key in given):
        raise ConfigError(
            f"{ignored} would have no effect: the embedded server is started, because {reason}. "
            'Remove that, or set inference.backend = "vllm".'
        )
    return BackendChoice(None, reason)
