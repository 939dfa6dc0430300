"""Makes the recurrent layers of hybrid models follow `Segments`.

transformers runs each such layer as a convolution and a scan, through functions in the model's module that also get the
forward pass's keyword arguments. Each is wrapped here, and runs as before unless it is given `segments`.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from inflight_models.segments import Segments

RECURRENT_LAYER = "linear_attention"  # in a config's `layer_types`
_CPU_CHUNK = 64  # the plain scans pad to whole chunks, and their cost grows with the square of one

Function = Callable[..., Any]


def _convolution(function: Function, segments: Segments, inputs: Tensor, weight: Tensor, *rest: Any, **kw: Any) -> Any:
    """Its state is the latest inputs that it can still reach. They come as (batch, channels, tokens)."""
    reach = weight.shape[-1] - 1

    def recurrence(tokens: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        (new,) = tokens
        seen = torch.cat([new.new_zeros(len(new), reach, new.shape[2]) if state is None else state, new], 1)
        return function(seen.mT, weight, *rest, **kw).mT[:, reach:], seen[:, new.shape[1] :]

    return segments.run(recurrence, inputs.mT).mT


def _gated_delta_rule(function: Function, segments: Segments, *qkv: Tensor, g: Tensor, beta: Tensor, **kw: Any) -> Any:
    def recurrence(tokens: list[Tensor], state: Tensor | None) -> Any:
        *own, g, beta = tokens
        carried = {"g": g, "beta": beta, "initial_state": state, "output_final_state": True}
        return function(*own, **kw | carried | _chunk_size(g))

    return segments.run(recurrence, *qkv, g, beta), None


def _mamba2(
    function: Function, segments: Segments, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **kw: Any
) -> Any:
    def recurrence(tokens: list[Tensor], state: Tensor | None) -> Any:
        x, dt, b, c = tokens
        return function(x, dt, a, b, c, **kw | {"initial_states": state, "return_final_states": True} | _chunk_size(x))

    return segments.run(recurrence, x, dt, b, c)


def _chunk_size(tokens: Tensor) -> dict[str, int]:
    return {} if tokens.is_cuda else {"chunk_size": min(tokens.shape[1], _CPU_CHUNK)}


# By its name in transformers: how a function follows segments, and the module and package of its kernel for GPUs.
_FUNCTIONS: dict[str, tuple[Function, str, str]] = {
    "causal_conv1d_fn": (_convolution, "causal_conv1d", "causal-conv1d"),
    "torch_chunk_gated_delta_rule": (_gated_delta_rule, "fla", "flash-linear-attention"),
    "mamba2_chunk_scan": (_mamba2, "mamba_ssm", "mamba-ssm"),
}


def recurrent_layers(model: Any) -> int:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ()).count(RECURRENT_LAYER)


def accept_segments(model: Any, device: torch.device) -> None:
    """From here on its forward pass takes `segments`. Hand those to `check_followed` afterwards."""
    slow = set()
    for module in {sys.modules[kind.__module__] for each in model.modules() for kind in type(each).__mro__}:
        for name, (follow, kernel, package) in _FUNCTIONS.items():
            if module.__name__.startswith("transformers.models.") and (function := vars(module).get(name)):
                slow |= {package} if device.type == "cuda" and not find_spec(kernel) else set()
                if not hasattr(function, "follows_segments"):
                    setattr(module, name, _following(function, follow))
    if slow:
        logger.warning("the recurrent layers run in plain torch, which is slow. Install {}.", ", ".join(sorted(slow)))


def check_followed(model: Any, segments: Segments) -> None:
    """In bfloat16, comparing results could miss a state that leaks from one branch into the next."""
    if segments.recurrences != 2 * recurrent_layers(model):
        raise NotImplementedError("its recurrent layers are neither gated delta nets nor Mamba2")


def _following(function: Function, follow: Function) -> Function:
    @wraps(function)
    def wrapped(*arguments: Any, segments: Segments | None = None, **keywords: Any) -> Any:
        if segments is None:
            return function(*arguments, **keywords)
        return eager(function, segments, *arguments, **keywords)

    eager: Function = torch.compiler.disable(follow)
    wrapped.follows_segments = True  # type: ignore[attr-defined]
    return wrapped
