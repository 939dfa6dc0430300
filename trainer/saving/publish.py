"""`weights/step_N/`. Each rank gathers and writes some layers, so that none ever holds the whole model."""

import copy
import json
import math
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from contracts.config import Config
from contracts.store import checked_json, files
from contracts.store.folder import RunFolder
from contracts.store.weights import MANIFEST, Manifest, Probe
from inflight_models.families import towers
from trainer.layout.paths import TokenPath
from trainer.layout.tree import Tree
from trainer.model.policy import PolicyModel
from trainer.saving.generation import save_generation_config
from trainer.saving.patching import Patcher
from trainer.saving.processor import copy_processor
from trainer.saving.writer import BackgroundWriter

FILE_BYTES = 2**30  # and at most one layer more. A rank holds only one file's tensors on its device at a time.


class Publisher:
    def __init__(
        self,
        policy: PolicyModel,
        tokenizer: Any,
        text: list[int],
        config: Config,
        folder: RunFolder,
        writer: BackgroundWriter,
    ) -> None:
        self._policy, self._text, self._folder, self._writer = policy, text, folder, writer
        self._world = writer.world
        self._dtype = self._world.dtype(config.inference.dtype)
        self._compute_dtype = self._world.dtype(config.trainer.dtype)
        self._adapter = config.trainer.lora is not None
        self._tensors = self._published_tensors()
        self._files = [list(self._tensors)] if self._adapter else _divide(self._tensors, self._dtype, self._world.size)
        self._small_files = self._render_small_files(tokenizer) if self._world.is_main else {}
        self._patcher = Patcher(config.weights.whole_interval, writer) if config.publishes_patches else None
        self._sizes: dict[str, tuple[str, int]] = {}  # of this rank's tensors: the file of each, and its bytes
        self.seconds: float | None = None  # that the latest finished version took

    def publish(self, version: int, *, whole: bool = False) -> None:
        """Do what needs the device and all ranks, and leave the rest to the writer. `whole`: patches won't do."""
        self._writer.finish()
        started, own, manifest = time.monotonic(), self._own_files(), Future[Manifest]()

        def write() -> None:
            with self._writer.shared_folder(self._folder.weights.folder(version)) as staged:
                patch, is_whole = None, True
                if self._patcher:
                    patch, is_whole = self._patcher.write(self._as_stored(own), staged, version, whole)
                else:
                    for name, tensors in self._as_stored(own):
                        save_file(tensors, staged / name, {"format": "pt"})
                        self._writer.settle(staged / name)
                if is_whole:
                    self._write_small_files(staged)
                if self._world.is_main:
                    described = msgspec.structs.replace(manifest.result(), patch=patch, whole=is_whole)
                    (staged / MANIFEST).write_bytes(checked_json.document(described))
            own.clear()
            self.seconds = time.monotonic() - started

        self._writer.start(write)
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

    def _own_files(self) -> dict[int, dict[str, Tensor]]:
        """In each round every rank gathers one file's tensors, and then all copy theirs to the host at once.

        A copy between two gathers would have all ranks wait for it.
        """
        world, own = self._world, {}
        for first in range(0, len(self._files), world.size):
            gathered = {}
            for writer, names in enumerate(self._files[first : first + world.size]):
                if writer == world.rank:
                    gathered = {name: self._whole(name) for name in names}
                elif writer // world.shards == world.replica:  # any other node has a whole copy of its own
                    for name in names:
                        self._whole(name)
            if gathered:
                own[first + world.rank] = {name: _to_host(gathered.pop(name)) for name in list(gathered)}
        return own

    def _whole(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        dtype = self._dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype  # a buffer keeps its own
        if isinstance(tensor, DTensor):
            return cast(DTensor, tensor.detach().to(self._world.device, dtype)).full_tensor()
        return tensor.detach().to(dtype)

    def _published_tensors(self) -> dict[str, Tensor]:
        model = self._policy.model
        if self._adapter:
            from trainer.model.lora import published_name

            return {published_name(name): each for name, each in model.named_parameters() if each.requires_grad}
        stored = model.state_dict().keys()
        # `named_parameters` lists tied weights once, as their files should.
        return {name: each for name, each in [*model.named_parameters(), *model.named_buffers()] if name in stored}

    def _as_stored(self, own: dict[int, dict[str, Tensor]]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each file's name and tensors."""
        count = len(self._files)
        for number, tensors in own.items():
            name = "adapter_model" if self._adapter else "model"
            name += ".safetensors" if count == 1 else f"-{number + 1:05}-of-{count:05}.safetensors"
            if not self._adapter:  # back to the layout of the model's own files, which vLLM expects
                tensors = revert_weight_conversion(self._policy.model, tensors)
            self._sizes |= {key: (name, tensor.nbytes) for key, tensor in tensors.items()}
            yield name, {key: tensor.contiguous() for key, tensor in tensors.items()}

    def _write_small_files(self, staged: Path) -> None:
        for name, content in self._small_files.items():
            files.make_folder((staged / name).parent)
            (staged / name).write_bytes(content)
        if len(self._files) > 1:
            sizes = {key: each for part in self._world.all_gather(self._sizes) for key, each in part.items()}
            index = {
                "metadata": {"total_size": sum(size for _, size in sizes.values())},
                "weight_map": {key: file for key, (file, _) in sizes.items()},
            }
            if self._world.is_main:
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
            save_generation_config(model.generation_config, tokenizer, Path(name))
            if towers(model):
                copy_processor(model.name_or_path, Path(name))
            return {path.relative_to(name): path.read_bytes() for path in Path(name).rglob("*") if path.is_file()}


def _divide(tensors: dict[str, Tensor], dtype: torch.dtype, ranks: int) -> list[list[str]]:
    """Each file's tensors; ranks write the files in turn. A layer stays together, since its files may fuse tensors."""
    layers: dict[str, list[str]] = {}
    for name in tensors:
        layers.setdefault(re.sub(r"(\.\d+\.).*", r"\1", name), []).append(name)
    rounds = math.ceil(sum(each.numel() for each in tensors.values()) * dtype.itemsize / FILE_BYTES / ranks)
    sizes, contents = [0] * rounds * ranks, [list[str]() for _ in range(rounds * ranks)]
    for names in layers.values():
        smallest = sizes.index(min(sizes))
        sizes[smallest] += sum(tensors[name].numel() for name in names)
        contents[smallest] += names
    return list(filter(None, contents))


def _to_host(tensor: Tensor) -> Tensor:
    """From a GPU into pinned memory, which is several times faster. `BackgroundWriter.start` waits for the copy."""
    return tensor.to("cpu", non_blocking=True)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
