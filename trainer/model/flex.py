"""Attention over a prefix tree on CUDA, by FlexAttention."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from trainer.layout.paths import Array
from trainer.layout.tree import Tree

BLOCK = 128


class FlexPlan:
    """The kernel visits only the tiles that hold an edge. They are found from each block's extremes."""

    def __init__(self, tree: Tree, window: int | None, device: torch.device) -> None:
        self._tokens = len(tree.ids)
        # Whole blocks, and at least two, so that one compiled kernel serves every row. Each extra token is a root.
        length = max(-(-self._tokens // BLOCK), 2) * BLOCK
        ends = np.concatenate([tree.ends, np.arange(self._tokens, length) + 1])
        positions = np.pad(tree.positions, (0, length - self._tokens))
        reach = positions + (window or length)

        end, depth, limit = (each.reshape(-1, BLOCK) for each in (ends, positions, reach))
        first = np.arange(0, length, BLOCK)[:, None]  # of each block of queries; keys run along the other axis
        some = (first >= first.T) & (first < end.max(1)) & (depth.min(1)[:, None] < limit.max(1))
        full = (first > first.T) & (first + BLOCK <= end.min(1)) & (depth.max(1)[:, None] < limit.min(1))

        ends_, positions_, reach_ = (torch.as_tensor(each, device=device).int() for each in (ends, positions, reach))

        def allowed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends_[key]) & (positions_[query] < reach_[key])

        tiles = (*_listed(some & ~full, device), *_listed(full, device))
        self.mask = BlockMask.from_kv_blocks(*tiles, BLOCK_SIZE=BLOCK, mask_mod=allowed)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, softcap: float | None) -> Tensor:
        """From (1, heads, tokens, size) to (1, tokens, heads, size)."""
        padding = (0, 0, 0, self.mask.shape[-1] - self._tokens)
        padded = (pad(each, padding).contiguous() for each in (query, key, value))
        output = self.kernel(scale, softcap)(*padded, self.mask)
        return output[:, :, : self._tokens].transpose(1, 2).contiguous()

    def kernel(self, scale: float | None, softcap: float | None) -> Callable[..., Tensor]:
        return _compiled(scale, softcap)


def _listed(tiles: Array, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys, and which."""
    counts, indices = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
    return tuple(torch.as_tensor(each, device=device).int()[None, None] for each in (counts, indices))  # type: ignore[return-value]


@cache
def _compiled(scale: float | None, softcap: float | None) -> Callable[..., Tensor]:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
        output: Tensor = flex_attention(query, key, value, capped if softcap else None, mask, scale, enable_gqa=True)
        return output

    cap = softcap or 1.0
    return torch.compile(attend)
