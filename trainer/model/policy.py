"""The model as the training loop sees it: a tree in, log-probabilities out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from inflight_models.recurrent import check_followed, recurrent_layers
from inflight_models.segments import Segment, Segments
from trainer.layout.tree import Tree
from trainer.model import head
from trainer.model.attention import BlockPlan, Plan, TreeAttention


class PolicyModel(nn.Module):
    """FSDP's root, so that the output head stays gathered while it is applied chunk by chunk."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.trees = False  # until the start-up check has passed, a micro-batch must be one plain sequence
        self.attention: type[Plan] = BlockPlan
        self.chunk_logits = head.CHUNK_LOGITS[device.type]

    @property
    def vocabulary(self) -> int:
        return int(self.model.get_output_embeddings().weight.shape[0])

    def layers(self) -> list[nn.Module]:
        """The blocks that are sharded, recomputed and compiled one by one."""
        names = self.model._no_split_modules or ()
        found: dict[str, nn.Module] = {}
        for name, module in self.model.named_modules():
            inner = any(name.startswith(f"{outer}.") for outer in found)
            if not inner and any(kind.__name__ in names for kind in type(module).__mro__):
                found[name] = module
        return list(found.values())

    def forward(self, tree: Tree, as_shipped: bool = False) -> tuple[Tensor, ...]:
        """What `head.score` gives. `as_shipped`: the log-probabilities alone, by the model's own forward pass."""
        ids = torch.as_tensor(tree.ids, device=self.device)[None]
        if as_shipped:
            table = self.model(input_ids=ids, use_cache=False).logits[0].float().log_softmax(-1)
            return (table[tree.row_tokens[tree.target_rows], tree.targets],)
        inputs: dict[str, Any] = {}
        if self.trees:
            inputs["position_ids"] = torch.as_tensor(tree.positions, device=self.device)[None]
            inputs["tree_attention"] = TreeAttention(tree, self.attention)
            if recurrent_layers(self.model):
                inputs["segments"] = Segments([Segment(*each) for each in tree.segments()], self.device)
        hidden = self.model.base_model(input_ids=ids, use_cache=False, **inputs)[0]
        if "segments" in inputs:
            check_followed(self.model, inputs["segments"])
        return head.score(hidden.squeeze(0), self.model, tree, self.chunk_logits)

    @torch.no_grad()
    def score(self, tree: Tree, as_shipped: bool = False) -> tuple[Tensor, ...]:
        """`forward`, with no backward pass to follow."""
        try:
            outputs: tuple[Tensor, ...] = self(tree, as_shipped)
            return outputs
        finally:
            if isinstance(self, FSDPModule):
                self.reshard()  # only a backward pass would, and the gathered weights would outlive the next update
