"""The embedded server: a continuous-batching engine on transformers, behind the part of vLLM's protocol that we use."""

import os

from contracts.config import Config

__all__ = ["serve"]


def serve(config: Config, key: str) -> None:
    """Serve the config's model until KeyboardInterrupt."""
    # OpenMP reads this as torch loads. By default idle threads spin for milliseconds, on cores that the trainer needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # weights load faster into huge pages
    os.environ["USE_HUB_KERNELS"] = "0"  # on CUDA, transformers would download other kernels than the trainer's
    from inference.embedded.server import run_server

    run_server(config, key)
