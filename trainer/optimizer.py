"""AdamW on gradients that were summed, not averaged: normalising comes last, so a step can start on half a batch."""

import math
import shlex
from collections.abc import Callable, Iterator

import torch
from loguru import logger
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from contracts.config import Config
from contracts.config.trainer import TrainerConfig
from inflight_common.errors import RunError
from inflight_models.families import towers
from trainer.world import World

_BUCKET_BYTES = 2**28


def learning_rate(config: Config, step: int) -> float:
    """The supervised steps and those of RL each run through a schedule of their own."""
    if config.sft and step <= config.sft_steps:
        return _scheduled(config.sft_trainer, step, config.sft.steps or config.max_steps)
    return _scheduled(config.trainer, step - config.sft_steps, config.max_steps and config.max_steps - config.sft_steps)


def _scheduled(trainer: TrainerConfig, step: int, steps: int | None) -> float:
    if step <= trainer.warmup_steps:
        return trainer.lr * step / trainer.warmup_steps
    if trainer.schedule == "constant" or steps is None:
        return trainer.lr
    done = (step - 1 - trainer.warmup_steps) / (steps - trainer.warmup_steps)
    left = 1 - done if trainer.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return trainer.min_lr + (trainer.lr - trainer.min_lr) * left


class Optimizer:
    def __init__(self, model: nn.Module, config: Config, world: World) -> None:
        self._world = world
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.frozen_towers = [] if config.trainer.train_vision else list(towers(model))
        self.adamw = torch.optim.AdamW(self.weights.values(), fused=True)
        self.configure(config)
        # Made now, for a checkpoint to load into. torch's own way, a step on zero gradients, would count as one.
        for weight in self.weights.values():
            self.adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        self.before_update: Callable[[], object] = lambda: None
        self.skipped = 0
        self.skipped_in_a_row = 0

    def configure(self, config: Config) -> None:
        self._config, trainer = config, config.trainer
        betas = (trainer.beta1, trainer.beta2)
        self.adamw.param_groups[0].update(betas=betas, eps=trainer.eps, weight_decay=trainer.weight_decay)

    def forget(self) -> None:
        """For a new objective, whose gradients have another scale."""
        self.before_update()
        for state in self.adamw.state.values():
            for tensor in state.values():
                tensor.zero_()

    @property
    def has_gradient(self) -> bool:
        return any(weight.grad is not None for weight in self.weights.values())

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        return {
            f"{kind}/{name}": tensor.detach()
            for name, weight in self.weights.items()
            for kind, tensor in {"weight": weight, **self.adamw.state[weight]}.items()
        }

    @torch.no_grad()
    def update(self, step: int, normaliser: float) -> float:
        """Divide the gradient by `normaliser`, clip it and apply it. Returns its norm before clipping."""
        trainer, world = self._config.trainer, self._world
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        shards = 1
        if isinstance(gradients[0], DTensor):  # FSDP has averaged over the ranks that hold one copy of the model
            gradients, shards = [gradient.to_local() for gradient in gradients], world.shards  # type: ignore[attr-defined]
        scale, replicas = shards / normaliser, world.size // shards
        if replicas > 1:
            _sum_over(
                world.mesh["replicate"].get_group() if world.mesh and shards > 1 else None, gradients, world.device
            )
        squares = torch.stack([gradient.flatten() @ gradient.flatten() for gradient in gradients]).sum().item()
        norm = scale * math.sqrt(sum(world.all_gather(squares)) / replicas)
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, scale / max(norm / trainer.max_grad_norm, 1))
            self.adamw.param_groups[0]["lr"] = learning_rate(self._config, step)
            self.before_update()
            self.adamw.step()
            self.skipped_in_a_row = 0
        else:
            self._skip(step)
        self.adamw.zero_grad()
        return norm

    def _skip(self, step: int) -> None:
        self.skipped += 1
        self.skipped_in_a_row += 1
        config, count = self._config, self.skipped_in_a_row
        if count >= config.trainer.max_skipped_steps:
            last_good = max(step - 1 - math.ceil((count - 1) / config.trainer.algorithm.minibatches), 0)
            raise RunError(
                f"the gradient was not finite {count} times in a row, up to step {step}. "
                'Check the rewards\' scale and your own loss, lower trainer.lr, or set trainer.dtype = "float32". '
                "The batches keep their rewards, so after mending a reward or an advantage, have them made again: "
                f"rl rewind {shlex.quote(str(config.output_dir))} --step {last_good}"
            )
        logger.warning("step {}: the gradient is not finite, so the update is skipped", step)


def _sum_over(group: ProcessGroup | None, gradients: list[Tensor], device: torch.device) -> None:
    """Once an update. Under hybrid sharding, this is all that crosses between the nodes."""
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.flatten() for gradient in bucket]).to(device)
        torch.distributed.all_reduce(flat, group=group)
        for gradient, total in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(total.view_as(gradient))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    start = size = 0
    for end, tensor in enumerate(tensors, 1):
        size += tensor.nbytes
        if size >= _BUCKET_BYTES or end == len(tensors):
            yield tensors[start:end]
            start, size = end, 0
