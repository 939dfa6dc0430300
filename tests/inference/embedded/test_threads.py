import pytest

from inference.embedded.threads import Reading, threads_for

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("cores", "own_s", "idle_s", "threads"),
    [
        (8, 0.0, 4.0, 8),  # nothing runs
        (8, 2.0, 2.0, 8),  # only the server runs, on half of the cores
        (8, 2.0, 1.0, 6),  # another process takes two cores
        (8, 0.5, 0.0, 4),  # the trainer wants them all
        (8, 0.0, 8.0, 8),  # two hardware threads on each core
        (1, 0.1, 0.0, 1),
    ],
)
def test_the_engine_takes_the_idle_cores_and_at_least_half(cores, own_s, idle_s, threads):
    assert threads_for(cores, Reading(10, 3, 50), Reading(10.5, 3 + own_s, 50 + idle_s)) == threads
