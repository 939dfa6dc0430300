import math
from collections import Counter

import pytest
import torch

from inference.embedded.engine.sampling import Distribution, Draw, sample, score
from tests.inference.embedded.harness import DEVICES

pytestmark = pytest.mark.quick

CHANCES = [0.1, 0.4, 0.2, 0.3]
LOGITS = torch.tensor([CHANCES[::-1], CHANCES]).log() + 7


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("distribution", "weights"),
    [
        (Distribution(), [1, 4, 2, 3]),
        (Distribution(temperature=0.5), [1, 16, 4, 9]),
        (Distribution(top_k=3), [0, 4, 2, 3]),
        (Distribution(top_p=0.6), [0, 4, 0, 3]),
        (Distribution(top_p=1e-9), [0, 1, 0, 0]),
        (Distribution(top_k=2, top_p=0.55), [0, 1, 0, 0]),  # top-p sees what top-k has left: 4/7 is enough
        (Distribution(temperature=0.5, top_p=0.5), [0, 1, 0, 0]),
        (Distribution(bias=((0, math.log(5)),), banned=frozenset({3})), [5, 4, 2, 0]),
    ],
)
def test_tokens_come_as_often_as_their_logprobs_say(distribution, weights, device):
    draws = [Draw(row=1, uniform=point / 1000, top=0) for point in range(1000)]
    sampled = sample(LOGITS.to(device), distribution, draws)
    chances = {id: weight / sum(weights) for id, weight in enumerate(weights) if weight}
    assert {id: n / 1000 for id, n in Counter(token.id for token in sampled).items()} == pytest.approx(
        chances, abs=2e-3
    )
    assert {token.id: math.exp(token.logprob) for token in sampled} == pytest.approx(chances, abs=1e-5)


def test_temperature_zero_takes_the_likeliest_and_reports_its_plain_logprob():
    sampled = sample(LOGITS, Distribution(temperature=0), [Draw(1, 0.0, 2), Draw(0, 0.99, 0), Draw(1, 0.99, 1)])
    assert [token.id for token in sampled] == [1, 2, 1]
    assert [token.logprob for token in sampled] == pytest.approx([math.log(0.4)] * 3, abs=1e-5)
    assert [[id for id, _ in token.top] for token in sampled] == [[1, 3], [], [1]]


def test_scores_give_each_tokens_logprob_and_rank():
    scores = score(LOGITS, [3, 3], top=0)
    assert [token.rank for token in scores] == [4, 2]
    assert [math.exp(token.logprob) for token in scores] == pytest.approx([0.1, 0.3], abs=1e-5)
