"""What `rl fit` asks of the process that has torch, and what it answers: a JSON line each."""

from typing import Any

from msgspec import Struct


class SizeRequest(Struct):
    config: dict[str, Any]  # with the ranks that the run would have
    trace: bool  # or use the formula, which takes no time


class Sizes(Struct, kw_only=True):
    peak_bytes: int  # of the tensors on one of the trainer's GPUs
    state_bytes: int  # of those, weights, gradients and moments
    host_bytes: int  # of one of the trainer's nodes
    untraced: str = ""  # why a trace that was asked for gave way to the formula
    shapes: dict[str, list[int]]  # of the weights
    kv_heads: int
    kv_values: int  # cached for a token, by each of those heads, over all layers
