"""Records which experts a model's routers choose, and makes them choose others.

Families weigh their experts in different ways, but each picks them by one `topk` inside a module named "...Router".
That call is replaced, so the weights still come from the router's own scores, and it still learns.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inflight_models.families import decoder


class Routers:
    def __init__(self, model: Any) -> None:
        """Raises ValueError if the model has none."""
        settings, layers = model.config.get_text_config(), getattr(decoder(model), "layers", ())
        found = {at: each for at, layer in enumerate(layers) for each in layer.modules() if _is_router(each)}
        self.experts = _first(settings, "num_experts", "num_local_experts", "n_routed_experts")
        self.shape = len(layers), _first(settings, "num_experts_per_tok", "top_k_experts")  # dense layers count too
        if not (found and self.experts and self.shape[1]):
            raise ValueError("it is no mixture of experts whose routers we can reach")
        self.layers = list(found)
        # (tokens, *shape), with -1 where a router is free. It stays set, since layers may be recomputed.
        self.imposed: Tensor | None = None
        self._chosen: dict[int, Tensor] = {}
        for at, router in found.items():
            router.forward = partial(torch.compiler.disable(self._route), at, router.forward)

    def chosen(self) -> Tensor:
        """(tokens, *shape): what the routers themselves picked in the latest pass. Dense layers have zeros."""
        dense = torch.zeros_like(self._chosen[self.layers[0]])
        return torch.stack([self._chosen.get(at, dense) for at in range(self.shape[0])], 1)

    def disagreements(self) -> tuple[int, int]:
        """How often, in the latest pass, a router would have picked another set than was imposed, and of how many."""
        if self.imposed is None:
            return 0, 0
        own, imposed = (each[:, self.layers].sort().values for each in (self.chosen(), self.imposed))
        known = imposed[..., 0] >= 0
        return int(((own != imposed).any(-1) & known).sum()), int(known.sum())

    def _route(self, layer: int, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with _Picking(self.experts, None if self.imposed is None else self.imposed[:, layer]) as picking:
            output = forward(*arguments, **keywords)
        if len(picking.own) != 1:
            raise NotImplementedError("its routers don't pick their experts by one topk")
        self._chosen[layer] = picking.own[0]
        return output


class _Picking(TorchFunctionMode):
    def __init__(self, experts: int, imposed: Tensor | None) -> None:
        super().__init__()
        self.own: list[Tensor] = []
        self._experts, self._imposed = experts, imposed

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):  # as among groups
            return result
        self.own.append(result[1])
        if self._imposed is None:
            return result
        picked = torch.where(self._imposed < 0, result[1], self._imposed)
        return torch.return_types.topk((args[0].gather(-1, picked), picked))


def _is_router(module: Any) -> bool:
    return type(module).__name__.endswith("Router")


def _first(settings: Any, *names: str) -> int:
    return next(filter(None, (getattr(settings, name, None) for name in names)), 0)
