"""`weights/step_N/`. Each rank gathers and writes some layers, so that none ever holds the whole model."""

import copy
import json
import re
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from contracts.config import Config
from contracts.store import checked_json, files
from contracts.store.folder import RunFolder
from contracts.store.weights import MANIFEST, Manifest, Probe
from trainer.layout.paths import Path as TokenPath
from trainer.layout.tree import Tree
from trainer.model.policy import Policy
from trainer.saving.writer import Writer


class Publisher:
    def __init__(
        self, policy: Policy, tokenizer: Any, text: list[int], config: Config, folder: RunFolder, writer: Writer
    ) -> None:
        self._policy, self._text, self._folder, self._writer = policy, text, folder, writer
        self._world = writer.world
        self._dtype = self._world.dtype(config.inference.dtype)
        self._compute_dtype = self._world.dtype(config.trainer.dtype)
        self._adapter = config.trainer.lora is not None
        self._tensors = self._published_tensors()
        self._owners = _divide(self._tensors, 1 if self._adapter else self._world.size)
        self._small_files = self._render_small_files(tokenizer) if self._world.leads else {}
        self.seconds: float | None = None  # that the latest finished version took

    def publish(self, version: int) -> None:
        """Do what needs the device and all ranks, and leave the rest to the writer."""
        self._writer.finish()
        started, own, manifest = time.monotonic(), self._own_tensors(), Future[Manifest]()

        def write() -> None:
            with self._writer.shared_folder(self._folder.weights.folder(version)) as staged:
                self._write_tensors(own, staged)
                for name, content in self._small_files.items():
                    files.make_folder((staged / name).parent)
                    (staged / name).write_bytes(content)
                if self._world.leads:
                    (staged / MANIFEST).write_bytes(checked_json.document(manifest.result()))
            own.clear()
            self.seconds = time.monotonic() - started

        self._writer.start([write])
        try:
            manifest.set_result(self._manifest(version))  # its probe is computed while the tensors are written
        finally:
            manifest.cancel()

    def _manifest(self, version: int) -> Manifest:
        logprobs = self._policy.score(Tree([TokenPath.of_text(self._text)]))[0].tolist()
        return Manifest(
            version=version,
            lineage=self._folder.lineage,
            dtype=_name(self._dtype),
            compute_dtype=_name(self._compute_dtype),
            adapter=self._adapter,
            probe=Probe(self._text, logprobs),
        )

    def _own_tensors(self) -> dict[str, Tensor]:
        own = {}
        for name, tensor in self._tensors.items():
            tensor = tensor.detach()
            if isinstance(tensor, DTensor):
                tensor = cast(DTensor, tensor.to(self._world.device, self._dtype)).full_tensor()
            if self._owners[name] == self._world.rank:
                is_weight = isinstance(self._tensors[name], torch.nn.Parameter)  # a buffer keeps its dtype
                own[name] = tensor.to("cpu", self._dtype if is_weight else tensor.dtype)
        return own

    def _published_tensors(self) -> dict[str, Tensor]:
        model = self._policy.model
        if self._adapter:
            from trainer.model.lora import published_name

            return {published_name(name): each for name, each in model.named_parameters() if each.requires_grad}
        stored = model.state_dict().keys()
        # `named_parameters` lists tied weights once, as their files should.
        return {name: each for name, each in [*model.named_parameters(), *model.named_buffers()] if name in stored}

    def _write_tensors(self, tensors: dict[str, Tensor], staged: Path) -> None:
        count = max(self._owners.values()) + 1
        name = "adapter_model" if self._adapter else "model"
        name += ".safetensors" if count == 1 else f"-{self._world.rank + 1:05}-of-{count:05}.safetensors"
        if tensors:
            if not self._adapter:  # back to the layout of the model's own files, which vLLM expects
                tensors = revert_weight_conversion(self._policy.model, tensors)
            save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, staged / name, {"format": "pt"})
            (staged / name).chmod(staged.stat().st_mode & 0o666)  # safetensors makes it private
            self._writer.settle(staged / name)
        if count > 1:
            parts = self._world.gather((dict.fromkeys(tensors, name), sum(each.nbytes for each in tensors.values())))
            index = {
                "metadata": {"total_size": sum(size for _, size in parts)},
                "weight_map": {key: file for names, _ in parts for key, file in names.items()},
            }
            if self._world.leads:
                (staged / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _render_small_files(self, tokenizer: Any) -> dict[Path, bytes]:
        """Once: saving a tokenizer takes longer than a small model's step."""
        model = self._policy.model
        with tempfile.TemporaryDirectory() as name:
            tokenizer.save_pretrained(name)
            if self._adapter:
                next(iter(model.peft_config.values())).save_pretrained(name)
            else:
                settings = copy.deepcopy(model.config)
                settings.dtype, settings.architectures = self._dtype, [type(model).__name__]
                settings.save_pretrained(name)
                # `save_pretrained` refuses settings that many models ship with, such as a temperature without sampling.
                model.generation_config.to_json_file(Path(name, "generation_config.json"))
            return {path.relative_to(name): path.read_bytes() for path in Path(name).rglob("*") if path.is_file()}


def _divide(tensors: dict[str, Tensor], ranks: int) -> dict[str, int]:
    """The rank that writes each tensor. A layer stays together, since its file layout may fuse its tensors."""
    layers: dict[str, list[str]] = {}
    for name in tensors:
        layers.setdefault(re.sub(r"(\.\d+\.).*", r"\1", name), []).append(name)
    sizes, owners = [0] * ranks, {}
    for names in layers.values():
        rank = sizes.index(min(sizes))
        sizes[rank] += sum(tensors[name].numel() for name in names)
        owners.update(dict.fromkeys(names, rank))
    return owners


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
