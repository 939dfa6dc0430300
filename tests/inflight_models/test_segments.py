import random

import pytest
import torch

from inflight_models.segments import Segment, Segments

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")


def running_total(tokens, state):
    totals = tokens[0].cumsum(1) + (0 if state is None else state[:, None])
    return totals, totals[:, -1]


@pytest.mark.parametrize("seed", range(30))
def test_each_token_sees_its_ancestors_and_nothing_else(seed):
    rng, segments, expected, totals = random.Random(seed), [], [], {None: 0}
    for at in range(rng.randint(1, 12)):
        segments.append(Segment(rng.randint(1, 9), rng.choice([None, *range(at)])))
        totals[at] = totals[segments[-1].parent]
        for _ in range(segments[-1].length):
            totals[at] += len(expected) ** 2
            expected.append(totals[at])
    values = torch.arange(len(expected))[None] ** 2
    assert Segments(segments, CPU).run(running_total, values)[0].tolist() == expected


def test_states_are_carried_from_one_pass_to_the_next():
    segments = Segments([Segment(3), Segment(4), Segment(3)], CPU, {2: [torch.tensor(100.0), torch.tensor(200.0)]})
    for _ in range(2):
        segments.run(running_total, torch.ones(1, 10))
    assert segments.final == [[3, 3], [4, 4], [103, 203]]
