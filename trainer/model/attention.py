"""Attention over a prefix tree, as an implementation that transformers' models can be switched to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from trainer.layout.paths import Array
from trainer.layout.tree import Tree
from trainer.model.flex import FlexPlan

NAME = "prefix_tree"
_BLOCK = 128
# Models hand these on to their attention, whose result they don't change.
_IGNORED_ARGUMENTS = {
    *("position_ids", "cache_position", "use_cache", "return_dict", "segments"),
    *("output_attentions", "output_router_logits"),
}


class BlockPlan:
    """Blocks of neighbouring queries, each against its own tokens and their ancestors only.

    Depth first, whatever ancestors a block has outside itself are its first token's. So a block costs its size times
    (depth + size), however long the row is.
    """

    def __init__(self, tree: Tree, window: int | None, device: torch.device, sees_ahead: bool = False) -> None:
        """With `sees_ahead`, a token of an image also attends to the rest of that image."""
        ahead = np.concatenate([each.ahead() for each in tree.stretches]) if sees_ahead else np.zeros_like(tree.ids)
        self._sizes, keys, masks = zip(*_blocks(tree, window or len(tree.ids), ahead), strict=True)
        self._masks = [None if mask is None else torch.as_tensor(mask, device=device) for mask in masks]
        self._key_counts = tuple(map(len, keys))
        self._keys = None if self._key_counts == self._sizes else torch.as_tensor(np.concatenate(keys), device=device)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """From (1, heads, tokens, size) to (1, tokens, heads, size)."""
        # One gather and one split: a slice for each block would fill a whole row of zeros in its backward pass.
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        if self._keys is not None:
            # Through float32, in which the backward pass then sums the many blocks that read a key.
            key, value = (each.float().index_select(1, self._keys).to(each.dtype) for each in (key, value))
        blocks = query.split(self._sizes, 1), key.split(self._key_counts, 1), value.split(self._key_counts, 1)
        outputs = [
            _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, scale, softcap, sinks)
            for q, k, v, mask in zip(*blocks, self._masks, strict=True)
        ]
        return torch.cat([each.transpose(1, 2) for each in outputs], 1)


def _blocks(tree: Tree, reach: int, ahead: Array) -> Iterator[tuple[int, Array, Array | None]]:
    """Each block's number of queries, its keys, and its mask, or None if that is plainly causal."""
    positions, ends = tree.positions, tree.ends
    branches = np.append(np.flatnonzero(np.diff(positions) != 1) + 1, len(positions))
    for root in np.flatnonzero(positions == 0).tolist():
        start, end = root, int(ends[root])
        # A tree's first path is a plain sequence. Unless it is short, that is worth a block of its own.
        stop = min(int(branches[np.searchsorted(branches, root, "right")]), root + reach)
        if (stop - root >= _BLOCK or stop == end) and not ahead[root:stop].any():
            yield stop - root, np.arange(root, stop), None
            start = stop
        while start < end:
            # Deep blocks are larger, so that the gathered keys stay within a few times the row.
            stop = min(start + max(_BLOCK, min(int(positions[start]), reach) // 4), end)
            queries = np.arange(start, stop)[:, None]
            last = queries + ahead[queries]
            seen = last.max() + 1
            keys = np.flatnonzero((ends[:seen] > start) & (positions[:seen] + reach > positions[queries].min()))
            allowed = (keys <= last) & (queries < ends[keys]) & (positions[queries] < positions[keys] + reach)
            yield stop - start, keys, np.where(allowed, np.float32(0), np.float32("-inf"))
            start = stop


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    by_hand = softcap or sinks is not None
    if by_hand or query.is_cuda:  # CUDA's kernel for masks has no grouped heads
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    if not by_hand:
        mask = None if mask is None else mask.to(query.dtype)
        grouped = key.shape[1] != query.shape[1]
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
        )
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = torch.tanh(scores / softcap).float() * softcap if softcap else scores.float()
    if mask is None:
        mask = torch.full(scores.shape[-2:], -torch.inf, device=scores.device).triu(1)
    scores = scores + mask
    if sinks is not None:  # each head has one more score, with no value
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


Plan = FlexPlan | BlockPlan


class TreeAttention:
    """One micro-batch's plans, shared by all layers with the same window."""

    def __init__(self, tree: Tree, kind: type[Plan], sees_ahead: Callable[[int | None], bool]) -> None:
        self._tree = tree
        self._sees_ahead = sees_ahead
        self._kind = kind
        self._plans: dict[tuple[int | None, type[Plan]], Any] = {}

    def plan(self, window: int | None, device: torch.device, kind: type[Plan] | None = None) -> Any:
        kind = kind or self._kind
        if (window, kind) not in self._plans:
            if self._tree.has_images and self._sees_ahead(window):  # which only the blockwise method can
                self._plans[window, kind] = BlockPlan(self._tree, window, device, sees_ahead=True)
            else:
                self._plans[window, kind] = kind(self._tree, window, device)
        return self._plans[window, kind]


@dataclass(frozen=True)
class _Window:
    """Stands in for a layer's mask. Not every model tells its attention function the window, but all tell the mask."""

    size: int | None

    def __getitem__(self, index: tuple[slice, ...]) -> "_Window":
        """Gemma 4 cuts its masks to the rows whose logits are wanted, which for us are all."""
        if any(each not in (slice(None), slice(0, None)) for each in index):
            raise NotImplementedError("it cuts its attention mask")
        return self


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    *,
    tree_attention: TreeAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    implemented = {"dropout": 0, "is_causal": True, "sliding_window": attention_mask.size}
    for name, given in others.items():
        if given is None or name in _IGNORED_ARGUMENTS:
            continue
        if name not in implemented or given != implemented[name]:
            raise NotImplementedError(f"its attention takes {name}")
    if s_aux is not None:  # sinks, which only the blockwise method has
        blocks = tree_attention.plan(attention_mask.size, query.device, BlockPlan)
        return blocks.attend(query, key, value, scaling, softcap, s_aux), None
    return tree_attention.plan(attention_mask.size, query.device).attend(query, key, value, scaling, softcap), None


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window:
    if use_vmap:  # which transformers sets for a mask function that is not one of its own
        raise NotImplementedError("its attention has a mask of its own")
    return _Window(local_size)


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, _mask)
