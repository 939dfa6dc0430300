"""What TRL's AsyncGRPOTrainer needs to run without a GPU: attention without CUDA, and weights without NCCL."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import requests
import torch
from safetensors.torch import save_file
from trl.trainer import async_grpo_trainer

from testkit.race.attention import attend


def patch(folder: Path, headers: dict[str, str]) -> None:
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attend)
    async_grpo_trainer.WeightTransferClient = partial(FolderTransfer, folder, headers)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # it asks CUDA, for a metric


class FolderTransfer:
    """Each version goes to `folder/N`, unhashed and unsynced. The server generates while it is written."""

    def __init__(self, folder: Path, headers: dict[str, str], vllm_client: Any, **_: Any) -> None:
        self._folder, self._client, self._headers, self._version = folder, vllm_client, headers, 0

    def init_weight_transfer(self) -> None:
        self._client.wait_for_server_ready(poll_interval_s=0.1)

    def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        if self._version:  # the server starts with the first
            (path := self._folder / str(self._version)).mkdir()
            save_file(dict(weights), path / "model.safetensors")
            (path / "written").touch()
            self._post("/pause?mode=keep&clear_cache=false")
            self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})
        self._version += 1

    def pause(self) -> None:
        """Left to `send_weights`."""

    def resume(self) -> None:
        self._post("/resume")

    def destroy(self) -> None:
        """It holds nothing open."""

    def _post(self, route: str, body: object = None) -> None:
        requests.post(self._client.server_url + route, json=body, headers=self._headers, timeout=600).raise_for_status()
