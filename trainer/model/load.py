"""From `model.name` to a policy that is ready to train. Each rank reads only its own shard of the weights."""

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoTokenizer

from contracts.config import Config
from contracts.config.reading.layers import read_text
from contracts.config.vllm_args import apply_overrides
from inflight_common.errors import ConfigError
from inflight_models.families import model_class, towers
from trainer.model import memory, resources
from trainer.model.policy import PolicyModel
from trainer.model.verify import choose_layout
from trainer.world import World

Builder = Callable[[Config, torch.dtype, torch.device, Callable[[Any], None]], Any]  # as `_from_pretrained`

ALWAYS_SHARD = "INFLIGHT_ALWAYS_SHARD"  # lets a host with one GPU check FSDP
_TEXT = "The old ferry left the harbour at dawn, and by noon the twelve passengers could no longer see any land at all."


def load_tokenizer(config: Config) -> Any:
    """With the chat template in force."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.model.name)
    except (OSError, ValueError) as error:
        raise _unloadable(config, error) from None
    if config.model.chat_template:
        tokenizer.chat_template = read_text(Path(config.model.chat_template))
    return tokenizer


def sample_ids(tokenizer: Any) -> list[int]:
    """A fixed text to check models on. Random ids would be so unlikely that rounding would dwarf any difference."""
    ids: list[int] = tokenizer.encode(_TEXT)
    if len(ids) < 16:
        raise ConfigError(f"model.name: {tokenizer.name_or_path} has no tokenizer that reads text. Save one with it.")
    return ids[:16]


def load_policy(config: Config, world: World, text: list[int], frozen: bool = False) -> PolicyModel:
    """`text` is for the start-up check. A `frozen` policy is the KL penalty's reference."""
    if not frozen:
        memory.check_room(skeleton(config), config, world)
    return assemble(_from_pretrained, config, world, text, frozen)


def assemble(build: Builder, config: Config, world: World, text: list[int], frozen: bool = False) -> PolicyModel:
    trainer = config.trainer
    compute = world.dtype(trainer.dtype)
    stored = compute if frozen or trainer.lora else torch.float32
    policies: list[PolicyModel] = []

    def prepare(model: Any) -> None:
        _tie(model)
        policies.append(policy := PolicyModel(model, world.device))
        # On one rank and in one dtype, FSDP would only add a copy of every weight and gradient.
        needed = world.size > 1 or stored != compute or trainer.cpu_offload
        if needed or (world.mesh and os.environ.get(ALWAYS_SHARD) == "1"):
            _shard(policy, config, world)

    model = build(config, stored, world.device, prepare)
    (policy,) = policies
    if trainer.cpu_offload:
        policy.cpu()
        for buffer in model.buffers():  # FSDP moves only weights back
            buffer.data = buffer.to(world.device)
    _choose_towers(model, config)
    if frozen:
        model.requires_grad_(False)
    elif trainer.lora:
        from trainer.model.lora import add_adapter  # peft takes a while to import

        add_adapter(policy, trainer.lora, config.seed)
    policy.eval()  # dropout would part the trainer's log-probabilities from the server's
    choose_layout(policy, config, world, text)
    for layer in policy.layers():
        if trainer.compile:
            layer.forward = torch.compile(layer.forward, dynamic=True)
        if resources.recomputes(config, world.device) and not frozen:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    return policy


def skeleton(config: Config, dtype: torch.dtype = torch.float32) -> Any:
    """The model with no weights, from its config alone."""
    kind, settings = _architecture(config)
    with torch.device("meta"):
        model = kind._from_config(settings, dtype=dtype, attn_implementation=_attention(settings))
    _tie(model)
    return model


def _choose_towers(model: Any, config: Config) -> None:
    if config.trainer.train_vision and not towers(model):
        raise ConfigError(f"trainer.train_vision is set, and {config.model.name} has no tower for images. Remove it.")
    for name, tower in towers(model).items():
        tower.requires_grad_(config.trainer.train_vision and "audio" not in name)


def _architecture(config: Config) -> tuple[Any, Any]:
    """The model's class, and the settings that it takes."""
    try:
        settings = AutoConfig.from_pretrained(config.model.name)
        kind = model_class(settings)
        if getattr(settings, "quantization_config", None):
            raise ValueError("it is quantised")
    except (OSError, ValueError) as error:
        raise _unloadable(config, error) from error
    apply_overrides(settings, config.inference.vllm.hf_overrides)  # the server's, so that both run one model
    text = settings.get_text_config()
    # Where the two differ, as in Mistral 3, the whole model's is only a default.
    settings.tie_word_embeddings = getattr(
        text if hasattr(text, "tie_word_embeddings") else settings, "tie_word_embeddings", False
    )
    return kind, settings if isinstance(settings, kind.config_class) else text


def _attention(settings: Any) -> str | None:
    """Older transformers would choose a kernel that ignores the cap."""
    return "eager" if getattr(settings.get_text_config(), "attn_logit_softcapping", None) else None


def _tie(model: Any) -> None:
    """transformers ties after loading, which is too late for FSDP."""
    if model.config.tie_word_embeddings:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight


def _from_pretrained(config: Config, dtype: torch.dtype, device: torch.device, prepare: Callable[[Any], None]) -> Any:
    """`prepare` gets the model while it has no weights. transformers then fills whatever shards it finds there."""
    kind, settings = _architecture(config)

    def build(_: type, *arguments: Any, **keywords: Any) -> Any:
        model = kind(*arguments, **keywords)
        prepare(model)
        return model

    loader: Any = type(kind.__name__, (kind,), {"__new__": build, "__module__": kind.__module__})
    try:
        model, report = loader.from_pretrained(
            config.model.name,
            config=settings,
            dtype=dtype,
            device_map={"": device},
            attn_implementation=_attention(settings),
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise ValueError(f"its files lack {min(report['missing_keys'])}")
    except (OSError, ValueError, SafetensorError) as error:
        raise _unloadable(config, error) from error
    return model


def _shard(policy: PolicyModel, config: Config, world: World) -> None:
    precision = MixedPrecisionPolicy(world.dtype(config.trainer.dtype), torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy() if config.trainer.cpu_offload else OffloadPolicy()
    placement = partial(_placement, world.shards)
    # Given both dimensions, FSDP would all-reduce between the nodes in every pass. The optimizer does so once.
    mesh = world.mesh and world.mesh["shard"]
    for module in [*policy.layers(), policy]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload, shard_placement_fn=placement)


def _placement(shards: int, weight: torch.nn.Parameter) -> Shard:
    """transformers can't load a shard that holds no expert, so a few experts are each cut up instead."""
    if weight.ndim != 3 or math.ceil(len(weight) / shards) * (shards - 1) < len(weight):
        return Shard(0)
    if weight.shape[2] % shards:
        raise ConfigError(f"{len(weight)} experts don't divide among {shards} ranks. Change trainer.ranks or nodes.")
    return Shard(2)


def _unloadable(config: Config, error: Exception) -> ConfigError:
    cause = str(error).strip().partition("\n")[0]
    return ConfigError(f"model.name: can't load {config.model.name}: {cause}. Name a whole Hugging Face causal model.")
