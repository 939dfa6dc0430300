"""Shows images to a model whose row is packed with many sequences, by changing what its decoder is called with."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inflight_models.families import decoder
from inflight_models.sight import Picture, Stretch

Features = list[Tensor]  # each with a row for each placeholder: the embeddings, then what the first layers add


def encode(model: Any, inputs: Mapping[str, Any]) -> Features:
    """One image's features, from what the processor made of it."""
    accepted = inspect.signature(model.base_model.get_image_features).parameters
    given = on_device(model, {name: value for name, value in inputs.items() if name in accepted})
    output = model.base_model.get_image_features(**given, return_dict=True)
    depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return [torch.cat([each.reshape(-1, each.shape[-1]) for each in pieces]) for pieces in depths]


def on_device(model: Any, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    weight = model.get_input_embeddings().weight
    tensors = {name: torch.as_tensor(value, device=weight.device) for name, value in inputs.items()}
    return {name: each.to(weight.dtype) if each.is_floating_point() else each for name, each in tensors.items()}


@contextmanager
def showing(model: Any, stretches: Sequence[Stretch], features: Callable[[Picture], Features]) -> Iterator[None]:
    """Inside, a forward pass on the row of `stretches` sees their images. `features` is asked once for each."""
    rows, pieces, encoded, filled, has_axes = [], [], dict[int, Features](), 0, False
    for sight, start, stop in stretches:
        for picture, places in sight.placed if sight else ():
            has_axes |= picture.footprint.grid is not None
            first, last = np.searchsorted(places, [start, stop]).tolist()
            if first < last:
                encoded[picture.key] = encoded.get(picture.key) or features(picture)
                rows.append(places[first:last] - start + filled)
                pieces.append([each[first:last] for each in encoded[picture.key]])
        filled += stop - start

    def change(_: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeddings = keywords["inputs_embeds"]
        if has_axes:
            positions = np.concatenate([each.positions() for each in stretches], 1)
            keywords["position_ids"] = torch.as_tensor(positions, device=embeddings.device)[:, None]
        if rows:
            index = torch.as_tensor(np.concatenate(rows), device=embeddings.device)
            own, *added = (torch.cat(depth).to(embeddings.dtype) for depth in zip(*pieces, strict=True))
            keywords["inputs_embeds"] = embeddings.index_copy(1, index, own[None])
            if added:  # Qwen3-VL
                mask = embeddings.new_zeros(1, filled, dtype=torch.bool).index_fill_(1, index, True)
                keywords |= {"visual_pos_masks": mask, "deepstack_visual_embeds": added}
        return arguments, keywords

    if not (rows or has_axes):
        yield
        return
    with decoder(model).register_forward_pre_hook(change, with_kwargs=True):
        yield


@contextmanager
def own_attention(model: Any) -> Iterator[None]:
    """Inside, the decoder attends as it was shipped."""
    ours = decoder(model).config._attn_implementation
    decoder(model).set_attn_implementation("eager")
    try:
        yield
    finally:
        decoder(model).set_attn_implementation(ours)
