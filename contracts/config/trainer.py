"""`[trainer]` and `[checkpoint]`."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from contracts.config.algorithm import AlgorithmConfig
from contracts.config.section import Section


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of each adapter matrix."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by alpha / rank."""
    target_modules: list[str] | None = Field(default=None, min_length=1)
    """Names of the linear layers to adapt, such as "q_proj". By default, all but the output head."""

    def parameters(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """The size of the adapter for a model whose tensors have these names and shapes."""
        total = 0
        for name, shape in shapes.items():
            *within, module = name.removesuffix(".weight").split(".")
            in_a_layer = any(part.isdigit() for part in within)  # which embeddings and the output head are not
            if len(shape) == 2 and in_a_layer and module in (self.target_modules or [module]):
                total += self.rank * sum(shape)
        return total


class TrainerConfig(Section):
    algorithm: AlgorithmConfig = AlgorithmConfig()
    lora: LoraConfig | None = None
    train_vision: bool = False
    """Also train the tower that encodes images, and its projector. By default they are frozen."""
    router_replay: bool = False
    """In a mixture of experts, send each token to the experts that the server chose for it."""

    lr: NonNegativeFloat = 1e-6
    """The learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls between the warm-up and `max_steps`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly to `lr`."""
    min_lr: NonNegativeFloat = 0
    """Where a linear or cosine schedule ends."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """AdamW's decay of the mean gradient."""
    beta2: float = Field(default=0.999, ge=0, lt=1)
    """AdamW's decay of the mean squared gradient."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is scaled down to this norm."""
    max_skipped_steps: PositiveInt = 3
    """A step whose gradient is not finite is skipped. This many in a row stop the run."""
    max_logprob_gap: PositiveFloat = 0.2
    """The run stops if server and trainer, on the same weights, differ by more than this, in mean nats a token."""

    ranks: PositiveInt = 1
    """Trainer processes on each node: one for each GPU."""
    nodes: PositiveInt = 1
    """Machines that train. Each runs the same `trainer` command."""
    rendezvous: str | None = None
    """With several nodes: "host:port" of one of them, for the rendezvous."""
    sharding: Literal["full", "hybrid"] = "full"
    """Shard the model over all ranks, or within each node, so that only gradients cross between nodes."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of compute; master weights stay float32. "auto" is bfloat16 on GPUs and float32 on CPUs."""
    layout: Literal["auto", "tree", "plain"] = "auto"
    """Prefix trees, or one sequence at a time. "auto" is trees where they give the model's own results."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens of prefix trees in one forward and backward pass. By default 8192 on GPUs and 1024 on CPUs."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass, to save memory. By default, on for GPUs and off for CPUs."""
    compile: bool = False
    """Run each layer through torch.compile."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory. For GPUs only."""
    cpu_threads: PositiveInt | None = None
    """Threads of each rank on the CPU. By default the ranks divide all the cores, and share them with the server."""

    @property
    def rendezvous_address(self) -> tuple[str, int]:
        """Port 0 stands for any free one."""
        host, _, port = (self.rendezvous or "127.0.0.1:0").rpartition(":")
        return host.strip("[]"), int(port)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.rendezvous is not None:
            host, _, port = self.rendezvous.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536):
                raise ValueError(f'rendezvous "{self.rendezvous}" is not "host:port". Write it as "node1:29500".')
        if self.train_vision and self.lora:
            raise ValueError("train_vision trains whole weights, and lora adapts only the language model. Remove one.")
        if self.min_lr and (self.schedule == "constant" or self.min_lr > self.lr):
            raise ValueError('min_lr is where the rate falls to. Keep it below lr, and set schedule = "cosine".')
        return self


class CheckpointConfig(Section):
    interval: PositiveInt = 10
    """Steps between checkpoints. The last step always gets one."""
