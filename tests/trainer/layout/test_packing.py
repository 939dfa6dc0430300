import random

import numpy as np
import pytest

from contracts.records import unpack_ids
from trainer.layout.packing import plan
from trainer.layout.paths import TokenPath
from trainer.layout.tree import Tree

pytestmark = pytest.mark.quick


def group(index, prompt, answers):
    return [TokenPath.of_text([index] * prompt + [100 + branch] * (size + 1)) for branch, size in enumerate(answers)]


def computed(shares):
    return [[len(Tree(paths).ids) if paths else 0 for paths in share] for share in shares]


@pytest.mark.parametrize("seed", range(60))
def test_every_path_is_placed_once_within_the_budget(seed):
    rng = random.Random(seed)
    ranks, budget, trees = rng.randint(1, 5), rng.randint(10, 200), seed % 4 > 0
    groups = [group(i, rng.randint(1, 60), rng.choices(range(1, 50), k=rng.randint(0, 8))) for i in range(seed % 7)]
    shares = plan(groups, ranks, budget, trees)
    assert len(shares) == ranks
    assert len({len(share) for share in shares}) == 1
    batches = [paths for share in shares for paths in share]
    assert sorted(id(path) for paths in batches for path in paths) == sorted(id(p) for paths in groups for p in paths)
    assert all(len(paths) <= 1 or (trees and len(Tree(paths).ids) <= budget) for paths in batches)


def test_a_tree_that_fits_is_never_split():
    shares = computed(plan([group(index, 50, [10] * 4) for index in range(6)], 2, 100, trees=True))
    assert shares == [[90] * 3] * 2


def test_one_group_is_shared_out_evenly():
    assert computed(plan([group(0, 20, [30] * 12)], 3, 8192, trees=True)) == [[20 + 4 * 30]] * 3


def test_ranks_get_equal_work_from_unequal_groups():
    rng = random.Random(0)
    groups = [group(index, rng.randint(20, 200), rng.choices(range(10, 300), k=8)) for index in range(64)]
    sizes = np.array(computed(plan(groups, 4, 4096, trees=True)))
    assert sizes.max(0).sum() < 1.1 * sizes.sum() / 4


def test_a_tree_is_cut_between_rollouts_not_between_their_turns():
    paths = [TokenPath.of_text([0] * 5 + [rollout] * 40 + [turn] * 6) for rollout in (1, 2) for turn in (7, 8, 9)]
    assert computed(plan([paths], 1, 110, trees=True)) == [[60, 60]]


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_prefix_once_under_its_true_ancestors(seed):
    rng = random.Random(seed)
    texts = [rng.choices(range(3), k=rng.randint(2, 9)) for _ in range(12)]
    paths = [TokenPath.of_text(text) for text in texts]
    tree = Tree(paths)
    contexts = [tuple(tree.ids[k] for k in range(q + 1) if q < tree.ends[k]) for q in range(len(tree.ids))]
    prefixes = {tuple(unpack_ids(path.ids)[: end + 1]) for path in paths for end in range(len(path))}
    assert sorted(contexts) == sorted(prefixes)
    assert [len(context) - 1 for context in contexts] == tree.positions.tolist()
    scored = [
        (*contexts[tree.row_tokens[row]], target) for row, target in zip(tree.target_rows, tree.targets, strict=True)
    ]
    assert sorted(scored) == sorted(tuple(text[: end + 1]) for text in texts for end in range(1, len(text)))
