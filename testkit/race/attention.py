"""FlashAttention's call for packed segments, on a CPU, for TRL's asynchronous trainer."""

from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float,
    **_: Any,
) -> torch.Tensor:
    """Tokens come first, then heads. A segment's queries are the last of its keys. There is no sliding window."""
    parts = zip(_split(query, cu_seqlens_q), _split(key, cu_seqlens_k), _split(value, cu_seqlens_k), strict=True)
    outputs = []
    for q, k, v in parts:
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        outputs.append(scaled_dot_product_attention(q, k, v, visible, scale=softmax_scale, enable_gqa=True))
    return torch.cat(outputs, 2)[0].transpose(0, 1)


def _split(tokens: torch.Tensor, bounds: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tokens.transpose(0, 1)[None].split([end - start for start, end in pairwise(bounds.tolist())], 2)
