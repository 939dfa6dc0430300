"""Reads a transformers config whose layers may differ, as Gemma 4's do in the size of their heads."""

from typing import Any


def widest_layer(settings: Any) -> Any:
    """The settings of the layer with the largest heads. Those of the whole model refuse to give what differs."""
    layers = settings.per_layer_config if getattr(settings, "is_heterogeneous", False) else [settings]
    return max(layers, key=lambda layer: getattr(layer, "head_dim", None) or 0)
