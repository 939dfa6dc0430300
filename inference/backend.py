"""A server back end: one way to serve the run's model. All speak the same part of vLLM's protocol, behind `guard`."""

import os
from pathlib import Path
from typing import Protocol

from contracts.config import Config
from inference.choice import BackendChoice
from inference.vllm.command import build_command
from inference.vllm.installation import Installation
from inflight_common.host.torch_variables import torch_variables


class Backend(Protocol):
    """Making one starts nothing, and refuses a config that it can't serve."""

    def serve(self, key: str, log: Path) -> None:
        """Until interrupted. `log` is the server's own: the output of a process that it starts goes beside it."""


def make_backend(config: Config, choice: BackendChoice) -> Backend:
    return VllmBackend(config, choice.vllm) if choice.vllm else EmbeddedBackend(config)


class EmbeddedBackend:
    def __init__(self, config: Config) -> None:
        self._config = config

    def serve(self, key: str, log: Path) -> None:
        os.environ.update(torch_variables())
        from inference.embedded.server import run_server

        run_server(self._config, key)


class VllmBackend:
    def __init__(self, config: Config, vllm: Installation) -> None:
        self._config, self._command = config, build_command(config, vllm)

    def serve(self, key: str, log: Path) -> None:
        from inference.vllm import launch  # imports httpx

        launch.serve(self._command, self._config, key, log.with_suffix(".vllm.log"))
