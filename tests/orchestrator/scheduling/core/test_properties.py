import pytest

from testkit.scheduling.sabotage import BUGS
from testkit.scheduling.world import POLICIES, check_seeds


def test_every_promise_holds_after_every_event():
    seen = check_seeds(range(1200))
    hazards = ["crash", "reconfigured", "failed", "unusable", "constant", "evicted", "set aside", "streamed"]
    hazards += ["opened on a lagging server"]
    hazards += ["rows edited", "code edited", "weight 0", "curriculum"]
    assert all(seen[each] > 20 for each in [*POLICIES, *hazards, "data ended", "no usable example"]), seen


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.promise)
def test_a_bug_put_in_on_purpose_is_caught(bug):
    _, violation = bug.first_caught()
    assert violation.promise == bug.promise
