"""The model as the training loop sees it: a tree in, log-probabilities out."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from inflight_models import vision
from inflight_models.families import decoder, sees_ahead, towers
from inflight_models.recurrent import check_followed, recurrent_layers
from inflight_models.routers import Routers
from inflight_models.segments import Segment, Segments
from inflight_models.sight import Picture
from trainer.layout.tree import Tree
from trainer.model import head
from trainer.model.attention import BlockPlan, Plan, TreeAttention

if TYPE_CHECKING:
    from inflight_models.processing import ImageProcessor


class PolicyModel(nn.Module):
    """FSDP's root, so that the output head stays gathered while it is applied chunk by chunk."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.trees = False  # until the start-up check has passed, a micro-batch must be one plain sequence
        self.attention: type[Plan] = BlockPlan
        self.chunk_logits = head.CHUNK_LOGITS[device.type]
        self.processor: ImageProcessor | None = None  # once an image has come
        self.routers: Routers | None = None  # once routes are replayed

    @property
    def vocabulary(self) -> int:
        return int(self.model.get_output_embeddings().weight.shape[0])

    def layers(self) -> list[nn.Module]:
        """The blocks that are sharded, recomputed and compiled one by one.

        A tower's are not among them. It runs only on ranks that have images, so it is gathered with the root.
        """
        names = {*(self.model._no_split_modules or ()), *(decoder(self.model)._no_split_modules or ())}
        found: dict[str, nn.Module] = {}
        for name, module in decoder(self.model).named_modules():
            inner = any(name.startswith(f"{outer}.") for outer in found)
            if not inner and any(kind.__name__ in names for kind in type(module).__mro__):
                found[name] = module
        return list(found.values())

    def forward(
        self, tree: Tree, as_shipped: Mapping[str, Any] | None = None, replay: bool = True
    ) -> tuple[Tensor, ...]:
        """What `head.score` gives. Without `replay`, routers choose for themselves.

        `as_shipped`: the log-probabilities alone, by the model's own forward pass, which also gets these inputs.
        """
        ids = torch.as_tensor(tree.ids, device=self.device)[None]
        if self.routers:
            routed = tree.experts if replay else None
            self.routers.imposed = None if routed is None else torch.as_tensor(routed, device=self.device)
        if as_shipped is not None:
            output = self.model(input_ids=ids, use_cache=False, **vision.on_device(self.model, as_shipped))
            table = output.logits[0].float().log_softmax(-1)
            return (table[tree.row_tokens[tree.target_rows], tree.targets],)
        inputs: dict[str, Any] = {}
        if self.trees:
            inputs["position_ids"] = torch.as_tensor(tree.positions, device=self.device)[None]
            inputs["tree_attention"] = TreeAttention(tree, self.attention, partial(sees_ahead, self.model.config))
            if recurrent_layers(self.model):
                inputs["segments"] = Segments([Segment(*each) for each in tree.segments()], self.device)
        with vision.showing(self.model, tree.stretches, self._features):
            hidden = self.model.base_model(input_ids=ids, use_cache=False, **inputs)[0]
        if trained := [
            each for tower in towers(self.model).values() for each in tower.parameters() if each.requires_grad
        ]:
            # Ranks must reduce the same gradients, whether they had an image or not.
            hidden = hidden + 0 * sum(each.flatten()[0] for each in trained)
        if "segments" in inputs:
            check_followed(self.model, inputs["segments"])
        return head.score(hidden.squeeze(0), self.model, tree, self.chunk_logits)

    def _features(self, picture: Picture) -> vision.Features:
        assert self.processor
        return vision.encode(self.model, self.processor.inputs(picture))

    @torch.no_grad()
    def score(self, tree: Tree, as_shipped: Mapping[str, Any] | None = None, replay: bool = True) -> tuple[Tensor, ...]:
        """`forward`, with no backward pass to follow."""
        try:
            outputs: tuple[Tensor, ...] = self(tree, as_shipped, replay)
            return outputs
        finally:
            if isinstance(self, FSDPModule):
                self.reshard()  # only a backward pass would, and the gathered weights would outlive the next update
