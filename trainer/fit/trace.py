"""The trainer's real step, as the first of its ranks, on tensors that have shapes and no values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from contracts.config import Config
from contracts.records import Group
from trainer.fit.allocations import Allocations
from trainer.layout.paths import TokenPath, TrainedCall
from trainer.layout.tree import Tree
from trainer.learner import Learner
from trainer.metrics import TrainingMetrics
from trainer.model import head, memory, resources
from trainer.model.flex import FlexPlan
from trainer.model.load import assemble, skeleton
from trainer.model.policy import PolicyModel
from trainer.world import World

GPU = torch.device("cuda")
_CPU = torch.device("cpu")


def traced_peak(config: Config) -> int:
    """The most bytes of tensors on one GPU, with full micro-batches in which every token is trained."""
    trainer = config.trainer
    settings = {
        "dtype": "bfloat16" if trainer.dtype == "auto" else trainer.dtype,
        "micro_batch_tokens": resources.micro_batch_tokens(config, GPU),
        "activation_checkpointing": resources.recomputes(config, GPU),
        "compile": False,
        "cpu_offload": False,
    }
    as_on_gpus = config.model_copy(update={"trainer": trainer.model_copy(update=settings)})
    # The fake tensors are the CPU's, since autograd asks a CUDA driver about any other.
    with fake_world(config, _CPU) as world, (allocations := Allocations()).counting():
        learner = fake_learner(as_on_gpus, world)
        allocations.peak = allocations.live
        run_step(learner, as_on_gpus, passes=2)  # the second meets the first one's gradients
    if not trainer.cpu_offload:
        return allocations.peak
    needs = memory.MemoryEstimate(skeleton(config), config, world.shards, GPU)
    return max(allocations.peak - needs.offloadable, needs.loading)


@contextmanager
def fake_world(config: Config, device: torch.device) -> Iterator[World]:
    """Inside, every new tensor is fake, and collectives do nothing."""
    trainer = config.trainer
    size = trainer.ranks * trainer.nodes
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        replicas = size // memory.shards_of(config)
        mesh = init_device_mesh(device.type, (replicas, size // replicas), mesh_dim_names=("replicate", "shard"))
        world = _FakeWorld(device, 0, size, mesh)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.set_multithreading_enabled(False):
            yield world
    finally:
        dist.destroy_process_group()


def fake_learner(config: Config, world: World) -> Learner:
    return Learner(config, world, list(range(16)), _load)


def run_step(learner: Learner, config: Config, passes: int) -> None:
    tree = _full_micro_batch(config, learner.policy)
    for _ in range(passes):
        learner.backward(tree, _NoMetrics(1))
    learner.optimizer.update(1, 1)


def _load(config: Config, world: World, text: list[int], frozen: bool = False) -> PolicyModel:
    # peft moves each new layer to the device that it is on already, and fake weights can't be moved.
    with patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):
        policy = assemble(_from_config, config, world, text, frozen)
    policy.attention, policy.chunk_logits = _Flash, head.CHUNK_LOGITS[GPU.type]
    return policy


def _from_config(config: Config, dtype: torch.dtype, device: torch.device, prepare: Callable[[Any], None]) -> Any:
    model = skeleton(config, dtype)
    blank, made = partial(torch.empty_like, device=device), {}
    for weight in model.parameters():
        made[weight] = torch.nn.Parameter(blank(weight))
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, made[weight])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, blank(buffer))
    prepare(model)
    return model


def _full_micro_batch(config: Config, policy: PolicyModel) -> Tree:
    longest = config.model.max_seq_len
    tokens = max(resources.micro_batch_tokens(config, GPU), longest) if policy.trees else longest
    group = Group(group_id=0, env="", example_id=0, lineage="", version=0, rollouts=[])
    paths = []
    for number, start in enumerate(range(0, tokens, longest)):
        ids = np.full(min(longest, tokens - start), number, np.int32)
        call = TrainedCall(
            positions=np.arange(len(ids)),
            targets=ids,
            temperature=config.orchestrator.sampling.temperature,
            group=group,
            version=0,
            end_version=0,
            sampler_logprobs=np.zeros(len(ids), np.float32),
            teacher_logprobs=None,
            advantage=1.0,
            rollout_tokens=len(ids),
        )
        paths.append(TokenPath(ids.tobytes(), [call]))
    return Tree(paths)


class _FakeWorld(World):
    def all_gather(self, value: Any) -> list[Any]:
        return [value] * self.size


class _NoMetrics(TrainingMetrics):
    """Metrics need values."""

    def add_gaps(self, *_: Any) -> None: ...

    def add_tokens(self, *_: Any) -> None: ...


class _Flash(FlexPlan):
    """FlexAttention has no backward pass on the CPU. This kernel keeps the same tensors for its own."""

    def kernel(self, scale: float | None, softcap: float | None) -> Callable[..., Tensor]:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return lambda query, key, value, _: flash(query, key, value)[0]
