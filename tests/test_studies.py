import pytest

from testkit.studies import Interval, Results

pytestmark = pytest.mark.quick


def test_a_study_goes_on_where_it_stopped_and_drops_the_runs_of_other_settings(tmp_path):
    path = tmp_path / "study.jsonl"
    for arm, seed in [("a", 1), ("a", 0), ("b", 0)]:
        Results(path).once(arm, seed, {"lr": 1}, lambda: {"reward": 0.5})
    assert Results(path).once("a", 0, {"lr": 1}, pytest.fail)["reward"] == 0.5
    assert [row["seed"] for row in Results(path).of("a")] == [0, 1]
    Results(path).once("a", 0, {"lr": 2}, lambda: {"reward": 0.75})
    assert [(row["arm"], row["reward"]) for row in Results(path).rows] == [("b", 0.5), ("a", 0.75)]


def test_the_interval_is_students():
    assert Interval.of([1, 2, 3, 4, 5]) == pytest.approx((3, 1.9632), abs=1e-3)  # 2.776 x sqrt(2.5 / 5)
    assert f"{Interval.of([0.0, 1.0, 2.0]):+.2f}" == "+1.00 ± 2.48"
