import numpy as np
import pytest

from inflight_common.errors import RunError
from tests.trainer.support import make_config
from trainer.sync_check import Evidence, WeightSyncCheck

pytestmark = pytest.mark.quick

NONE = Evidence()


def evidence(gaps, temperature=1.0):
    return Evidence(Evidence.distance(np.array(gaps), temperature), len(gaps))


@pytest.mark.parametrize(
    ("fresh", "stale"),
    [
        (evidence([0.05] * 40), NONE),  # rounding
        (evidence([0.02] * 39 + [15]), NONE),  # one token went to other experts
        (evidence([0.5] * 40, temperature=0.1), NONE),
        (NONE, evidence([0.7] * 40)),  # a high learning rate
        (evidence([0.01] * 40), evidence([3] * 40)),  # a very high one, and the sync is seen to work
    ],
)
def test_no_false_alarm(fresh, stale):
    watch = WeightSyncCheck(make_config("model"))
    for step in range(1, 100):
        watch.check(step, fresh, stale)
    with pytest.raises(RunError, match="same version"):
        watch.check(100, evidence([0.3] * 40), NONE)


def test_small_steps_add_up_to_a_verdict():
    watch = WeightSyncCheck(make_config("model"))
    watch.check(1, evidence([1] * 20), NONE)
    with pytest.raises(RunError, match=r"1\.00 a token.*another model"):
        watch.check(2, evidence([1] * 20), NONE)


def test_a_huge_gap_on_stale_tokens_must_last():
    watch = WeightSyncCheck(make_config("model"))
    for step in range(1, 40):
        watch.check(step, NONE, evidence([0.1 if step == 20 else 1.5] * 40))
    with pytest.raises(RunError, match="sync is dead"):
        watch.check(40, NONE, evidence([1.5] * 40))
