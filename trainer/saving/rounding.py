"""How much of what was learned survives a narrower dtype. A change below half a weight's spacing is rounded away."""

from collections.abc import Iterable

import torch
from torch import Tensor

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def shares_kept(weights: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """For each dtype, how far the rounded weights moved in the direction of the change, as a share of its length.

    `weights` are the base model's tensors, each with its change. With no change, nothing is lost.
    """
    whole, kept = 0.0, dict.fromkeys(DTYPES, 0.0)
    for base, change in weights:
        base, change = base.detach().float(), change.detach().float()
        whole += float(change.square().sum())
        trained = base + change
        for name, dtype in DTYPES.items():
            kept[name] += float(((trained.to(dtype).float() - base.to(dtype).float()) * change).sum())
    return {name: part / whole if whole else 1.0 for name, part in kept.items()}
