import random
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from trainer.layout.paths import TokenPath
from trainer.layout.tree import Tree
from trainer.model.attention import NAME, BlockPlan, TreeAttention
from trainer.model.flex import BLOCK, FlexPlan

CPU = torch.device("cpu")


def random_tree(seed):
    """A few trees, each with long and short branches."""
    rng, texts = random.Random(seed), []
    for index in range(8):
        stem = rng.choice(texts)[: rng.randint(1, 400)] if texts and rng.random() < 0.8 else []
        texts.append(stem + [rng.randrange(99)] + [index] * rng.choice([1, 20, 140, 300]))
    return Tree([TokenPath.of_text(text) for text in texts])


def edges(tree, window):
    """By walking from each token up to its root."""
    allowed, line = np.zeros((len(tree.ids),) * 2, bool), []
    for token, depth in enumerate(tree.positions):
        line[depth:] = [token]
        allowed[token, line[-window:] if window else line] = True
    return torch.as_tensor(allowed)


def assert_attends_densely(kind, tree, window, softcap, device, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(tree.ids), 16, device=device, requires_grad=True) for heads in (2, 1, 1)]
    query, key, value = inputs
    scores = query @ key.mT * 0.3
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    expected = (scores.masked_fill(~edges(tree, window).to(device), -torch.inf).softmax(-1) @ value).transpose(1, 2)
    found = kind(tree, window, device).attend(query, key, value, 0.3, softcap)
    direction = torch.randn_like(found)
    results = ((each, *torch.autograd.grad(each, inputs, direction)) for each in (found, expected))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (7, None), (150, None), (None, 2.0), (150, 2.0)])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_give_dense_attention(seed, window, softcap):
    assert_attends_densely(BlockPlan, random_tree(seed), window, softcap, CPU, 1e-4)


@pytest.mark.parametrize(
    "argument",
    [{"dropout": 0.1}, {"is_causal": False}, {"sliding_window": 4}, {"one_to_come": 1}],
)
def test_an_argument_that_is_not_implemented_is_refused(argument):
    tree, inputs = Tree([TokenPath.of_text([1, 2, 3])]), [torch.zeros(1, 2, 2, 16)] * 3
    attend = partial(
        AttentionInterface()[NAME],
        None,
        *inputs,
        AttentionMaskInterface()[NAME](),
        tree_attention=TreeAttention(tree, BlockPlan, lambda window: False),
    )
    attend(**dict.fromkeys(argument))
    with pytest.raises(NotImplementedError, match=min(argument)):
        attend(**argument)


def test_the_cost_follows_the_edges_not_the_square_of_the_row():
    def visited(groups):
        tree = Tree([TokenPath.of_text([0, g] + [1] * 254 + [b] * 129) for g in range(groups) for b in range(2, 18)])
        blocks, tiles = BlockPlan(tree, None, CPU), FlexPlan(tree, None, CPU).mask
        pairs = (
            np.dot(blocks._sizes, blocks._key_counts),
            (tiles.kv_num_blocks + tiles.full_kv_num_blocks).sum() * BLOCK**2,
        )
        return [float(each / (tree.positions + 1).sum()) for each in pairs]

    assert max(visited(1) + visited(8)) < 2.5


@pytest.mark.parametrize("window", [None, 7, 300])
@pytest.mark.parametrize("seed", range(6))
def test_flex_tiles_and_mask_give_exactly_the_edges(seed, window):
    """As the kernel reads them: a full tile is not masked, and one that isn't listed is not visited."""
    tree = random_tree(seed)
    mask = FlexPlan(tree, window, CPU).mask
    tokens = torch.arange(mask.shape[-1])

    def listed(counts, indices):
        tiles = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            tiles[row, indices[0, 0, row, :count]] = True
        return tiles.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    allowed = listed(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, tokens[:, None], tokens[None])
    allowed |= listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    expected = torch.block_diag(edges(tree, window), torch.eye(len(tokens) - len(tree.ids), dtype=torch.bool))
    assert torch.equal(allowed, expected)


def test_flex_attention_forward_gives_the_blockwise_result(monkeypatch):
    """Through torch's reference for the kernel, which has no backward pass on the CPU."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    tree = Tree([TokenPath.of_text([0] * 100 + [branch] * 70) for branch in range(3)])
    inputs = [torch.randn(1, heads, len(tree.ids), 16) for heads in (4, 2, 2)]
    found, expected = (kind(tree, 150, CPU).attend(*inputs, 0.31, 2.0) for kind in (FlexPlan, BlockPlan))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [FlexPlan, BlockPlan])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (150, None), (150, 2.0)])
def test_cuda_gives_dense_attention(kind, window, softcap):
    for seed in range(3):
        assert_attends_densely(kind, random_tree(seed), window, softcap, torch.device("cuda"), 5e-3)
