import numpy as np
import pytest

from inflight_common.errors import RunError
from tests.trainer.support import make_config
from trainer.sync_check import LogprobGap, WeightSyncCheck

pytestmark = pytest.mark.quick

NONE = LogprobGap()


def gap(gaps, temperature=1.0):
    return LogprobGap(LogprobGap.distance(np.array(gaps), temperature), len(gaps))


@pytest.mark.parametrize(
    ("fresh", "stale"),
    [
        (gap([0.05] * 40), NONE),  # rounding
        (gap([0.02] * 39 + [15]), NONE),  # one token went to other experts
        (gap([0.5] * 40, temperature=0.1), NONE),
        (NONE, gap([0.7] * 40)),  # a high learning rate
        (gap([0.01] * 40), gap([3] * 40)),  # a very high one, and the sync is seen to work
    ],
)
def test_no_false_alarm(fresh, stale):
    sync = WeightSyncCheck(make_config("model"))
    for step in range(1, 100):
        sync.check(step, fresh, stale)
    with pytest.raises(RunError, match="same version"):
        sync.check(100, gap([0.3] * 40), NONE)


def test_small_steps_add_up_to_a_verdict():
    sync = WeightSyncCheck(make_config("model"))
    sync.check(1, gap([1] * 20), NONE)
    with pytest.raises(RunError, match=r"1\.00 a token.*another model"):
        sync.check(2, gap([1] * 20), NONE)


def test_a_huge_gap_on_stale_tokens_must_last():
    sync = WeightSyncCheck(make_config("model"))
    for step in range(1, 40):
        sync.check(step, NONE, gap([0.1 if step == 20 else 1.5] * 40))
    with pytest.raises(RunError, match="sync is dead"):
        sync.check(40, NONE, gap([1.5] * 40))
