"""The start-up check: our layout and our head must give what the model's own forward pass gives."""

import torch
from loguru import logger
from torch import Tensor

from contracts.config import Config
from inflight_common.errors import ConfigError
from inflight_models.families import decoder
from inflight_models.recurrent import RECURRENT_LAYER, accept_segments, recurrent_layers
from trainer.layout.paths import TokenPath, in_tree_order
from trainer.layout.tree import Tree
from trainer.model import attention
from trainer.model.flex import FlexPlan
from trainer.model.policy import PolicyModel
from trainer.model.resources import attention_heads
from trainer.world import World

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # mean nats a token
_TREE_LAYERS = {"full_attention", "sliding_attention", RECURRENT_LAYER}


def choose_layout(policy: PolicyModel, config: Config, world: World, text: list[int]) -> None:
    """Switch `policy` to prefix trees, if they work on it."""
    dtype, layout = world.dtype(config.trainer.dtype), config.trainer.layout
    branches = [text[:10], text[:4] + text[10:13], text[12:]]
    paths = [path for path, _ in in_tree_order(map(TokenPath.of_text, branches))]
    expected = torch.cat([policy.score(Tree([path]), as_shipped={})[0] for path in paths])

    def differs(trees: list[Tree]) -> str | None:
        return difference(torch.cat([policy.score(tree)[0] for tree in trees]), expected, config, world)

    if layout != "plain":
        own = decoder(policy.model).config._attn_implementation
        try:
            problem = _unfit_layers(policy) or _switch_to_trees(policy) or differs([Tree(paths)])
        except (NotImplementedError, TypeError, AttributeError, ValueError) as error:
            # The last three: the model did something else with its mask.
            problem = str(error) if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {error}"
            getattr(policy, "reset_iter_state", lambda: None)()
        if not problem:
            if world.device.type == "cuda" and all(world.all_gather(_flex_works(policy, dtype))):
                policy.attention = FlexPlan
            return
        policy.trees = False
        decoder(policy.model).set_attn_implementation(own)
        if layout == "tree":
            raise ConfigError(f'prefix trees don\'t work on this model ({problem}). Set trainer.layout = "auto".')
        logger.warning("prefix trees don't work on this model ({}): training one sequence at a time", problem)
    if problem := differs([Tree([path]) for path in paths]):
        raise ConfigError(
            f"{config.model.name} makes its logits in a way that the trainer can't repeat in chunks ({problem}). "
            "Choose another model."
        )


def difference(found: Tensor, expected: Tensor, config: Config, world: World) -> str | None:
    """In words, if it is more than rounding. All ranks agree."""
    gap = world.broadcast((found - expected).abs().mean().item())
    return None if gap <= _TOLERANCE[world.dtype(config.trainer.dtype)] else f"log-probabilities differ by {gap:.2g}"


def _unfit_layers(policy: PolicyModel) -> str | None:
    """A short text can't show everything: attention in chunks of 8,192, say."""
    kinds = set(getattr(policy.model.config.get_text_config(), "layer_types", None) or ()) - _TREE_LAYERS
    return f"it has {min(kinds)} layers" if kinds else None


def _switch_to_trees(policy: PolicyModel) -> str | None:
    decoder(policy.model).set_attn_implementation(attention.NAME)
    if recurrent_layers(policy.model):
        accept_segments(policy.model, policy.device)
    policy.trees = decoder(policy.model).config._attn_implementation == attention.NAME
    return None if policy.trees else "its attention can't be replaced"


def _flex_works(policy: PolicyModel, dtype: torch.dtype) -> bool:
    """FlexAttention is compiled for this GPU and head size. Hold it against the blockwise path, on two lengths."""
    settings = policy.model.config.get_text_config()
    heads, shared_heads, size = attention_heads(settings)
    softcap = getattr(settings, "attn_logit_softcapping", None)

    def run(plan: attention.Plan, inputs: list[Tensor]) -> Tensor:
        output = plan.attend(inputs[0], inputs[1], inputs[2], size**-0.5, softcap)
        gradients = torch.autograd.grad(output.float().square().sum(), inputs)
        return torch.cat([each.flatten().float() for each in (output, *gradients)])

    try:
        for branches in (2, 5):
            tree = Tree([TokenPath.of_text([0] * 300 + [branch] * 70) for branch in range(branches)])
            shapes = [(1, count, len(tree.ids), size) for count in (heads, shared_heads, shared_heads)]
            inputs = [torch.randn(shape, device=policy.device, dtype=dtype, requires_grad=True) for shape in shapes]
            found, expected = (run(kind(tree, None, policy.device), inputs) for kind in (FlexPlan, attention.BlockPlan))
            if not (found - expected).norm() < 0.05 * expected.norm():
                raise ValueError("its results differ")
    except Exception as error:  # the compiler raises many unrelated types
        cause = str(error).strip().partition("\n")[0]
        logger.warning("FlexAttention does not work here ({}): using the slower blockwise attention", cause)
        return False
    return True
