import itertools
import random

import numpy as np
import pytest

from inference.embedded.model.tiles import CPU_COSTS, GPU_COSTS, Span, stack_tiles

pytestmark = pytest.mark.quick


def random_spans(rng):
    fresh = iter(rng.sample(range(20_000), 20_000))
    paths, spans, row = [[]], [], 0
    for _ in range(rng.randint(1, 30)):
        parent = rng.choice(paths)
        path = parent[: rng.randint(0, len(parent))] + list(itertools.islice(fresh, rng.choice([1, 1, 5, 300])))
        paths.append(path)
        spans.append(Span(np.array(path), rng.choice([len(path) - 1, rng.randrange(len(path))]), row))
        row = spans[-1].rows.stop
    return spans


@pytest.mark.parametrize("costs", [CPU_COSTS, GPU_COSTS])
@pytest.mark.parametrize("seed", range(10))
def test_each_row_sees_exactly_its_own_path_in_order(seed, costs):
    spans = random_spans(random.Random(seed))
    seen = {}
    for stack in stack_tiles(spans, costs):
        for rows, slots, distances in zip(*stack, strict=True):
            for row, back in zip(rows[rows >= 0].tolist(), distances, strict=False):
                assert row not in seen
                seen[row] = dict(zip(back[back >= 0].tolist(), slots[back >= 0].tolist(), strict=True))
    assert seen == {
        row: dict(enumerate(span.path[position::-1].tolist()))
        for span in spans
        for position, row in enumerate(span.rows, span.start)
    }


def test_a_shared_prompt_is_read_once():
    spans = [Span(np.array([*range(400), 400 + row]), 400, row) for row in range(16)]
    assert [stack.slots.shape for stack in stack_tiles(spans, CPU_COSTS)] == [(1, 416)]
