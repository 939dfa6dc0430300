"""Attention over the KV cache, which transformers calls in place of its own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from inference.embedded.model.tiles import AHEAD, CPU_COSTS, GPU_COSTS, Span, stack_tiles

IMPLEMENTATION = "inflight_cached"
# The window comes with the mask, as it does in eager attention.
_IMPLEMENTED = {"scaling", "softcap", "s_aux", "sliding_window", "step_attention"}
# Models hand these down through every layer, and eager attention ignores them too.
_NOT_FOR_ATTENTION = {"position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict", "segments"}
_NEUTRAL = {"dropout": 0, "is_causal": True}


class KVCache:
    """Keys and values by layer, each [slots, heads, size]. A layer's first call shows its shapes."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @property
    def bytes_per_token(self) -> int:
        return sum(store[0].nbytes for layer in self._layers.values() for store in layer)

    def write(self, layer: nn.Module, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = (
                key.new_empty(self.tokens, *key.shape[1:]),
                key.new_empty(self.tokens, *value.shape[1:]),
            )
        keys, values = self._layers[layer]
        return keys.index_copy_(0, slots, key.to(keys.dtype)), values.index_copy_(0, slots, value.to(keys.dtype))


class StepAttention:
    """All that the layers of one step have in common."""

    def __init__(
        self,
        cache: KVCache,
        spans: list[Span],
        device: torch.device,
        sees_ahead: Callable[[int | None], bool] | None = None,
    ) -> None:
        """`sees_ahead` tells the windows of the layers that attend ahead within an image."""
        self._sees_ahead = sees_ahead
        tiled = spans if sees_ahead else [span._replace(sight=None) if span.sight else span for span in spans]
        stacks = stack_tiles(tiled, CPU_COSTS if device.type == "cpu" else GPU_COSTS)
        padded_rows = np.concatenate([stack.rows.ravel() for stack in stacks])
        self._cache = cache
        self._written = torch.from_numpy(np.concatenate([span.path[span.start :] for span in spans])).to(device)
        self._padded_rows = torch.from_numpy(padded_rows.clip(min=0)).to(device)
        self._unpadded = torch.from_numpy(padded_rows.argsort()[-len(self._written) :]).to(device)
        self._sizes = [stack.rows.size for stack in stacks]
        self._slots = [torch.from_numpy(stack.slots.ravel()).to(device) for stack in stacks]
        self._distances = [torch.from_numpy(stack.distances).to(device) for stack in stacks]
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, options: dict[str, Any]
    ) -> Tensor:
        """The tensors and the result are [rows, heads, size]."""
        # Every row is written before any is read, so a row can attend to what another sequence adds in this step.
        keys, values = self._cache.write(layer, self._written, key, value)
        heads, kv_heads = query.shape[1], key.shape[1]
        group = heads // kv_heads
        masks = self._masks_for(window, group, keys.dtype)
        queries = query.to(keys.dtype).index_select(0, self._padded_rows).split(self._sizes)
        outputs = []
        for stacked, slots, mask in zip(queries, self._slots, masks, strict=True):
            tiles, _, _, width = mask.shape
            # The heads that share a key head become extra rows, so keys are never repeated.
            folded = stacked.view(tiles, -1, kv_heads, group, query.shape[2]).transpose(1, 2).flatten(2, 3)
            tile_keys = keys.index_select(0, slots).view(tiles, width, kv_heads, -1).transpose(1, 2)
            tile_values = values.index_select(0, slots).view(tiles, width, kv_heads, -1).transpose(1, 2)
            output = _attend(folded, tile_keys, tile_values, mask, options)
            outputs.append(output.unflatten(2, (-1, group)).transpose(1, 2).reshape(len(stacked), heads, -1))
        return torch.cat(outputs).index_select(0, self._unpadded)

    def _masks_for(self, window: int | None, group: int, dtype: torch.dtype) -> list[Tensor]:
        if (window, group) not in self._masks:
            masks = self._masks[window, group] = []
            for distances in self._distances:
                hidden = (distances < 0) | (distances >= window) if window else distances < 0
                if self._sees_ahead and self._sees_ahead(window):
                    hidden &= distances != AHEAD
                mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
                masks.append(mask.repeat_interleave(group, dim=1)[:, None])
        return self._masks[window, group]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    scale, softcap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
    if softcap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores: Tensor = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    if softcap is not None:  # Gemma 2
        scores = (scores / softcap).tanh() * softcap
    scores = scores + mask
    if sinks is not None:  # GPT-OSS: each head has one more score, with no value
        tiles, kv_heads, rows, _ = scores.shape
        by_head = sinks.view(1, kv_heads, -1, 1)
        scores = torch.cat([scores, by_head.repeat(tiles, 1, rows // by_head.shape[2], 1)], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


def _forward(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: int | None, **options: Any
) -> tuple[Tensor, None]:
    for name in options.keys() - _IMPLEMENTED - _NOT_FOR_ATTENTION:
        given = options[name]
        if not (given is None or name.startswith("output_") or (name in _NEUTRAL and given == _NEUTRAL[name])):
            raise NotImplementedError(f"its attention takes `{name}`, which is not implemented")
    step: StepAttention = options["step_attention"]
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return step.attend(layer, query, key, value, attention_mask, options)[None], None


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Takes the place of a layer's mask. Some models make their sliding window known in no other way."""
    return local_size


AttentionInterface.register(IMPLEMENTATION, _forward)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
