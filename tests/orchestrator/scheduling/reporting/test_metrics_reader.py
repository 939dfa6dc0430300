import pytest

from orchestrator.scheduling.reporting.metrics_reader import MetricsReader
from testkit.watched import add_evaluation, add_step, new_run

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("bytes_at_once", [1, 300, 2**20])
def test_each_step_comes_once_and_whole_however_it_is_cut(tmp_path, monkeypatch, bytes_at_once):
    monkeypatch.setattr("orchestrator.scheduling.reporting.metrics_reader._BYTES_AT_ONCE", bytes_at_once)
    _, folder = new_run(tmp_path)
    reader, steps, evaluations = MetricsReader(folder, after_step=1), [], []
    for step in range(1, 13):
        add_step(folder, step, {"a": -1.0}, publish=False)
        if step % 4 == 0:
            add_evaluation(folder, step - 2, {"a": step})
            for new_steps, new_evaluations in reader.read():
                steps += new_steps
                evaluations += new_evaluations
        add_step(folder, step, {"a": step / 8})
    assert [(row["step"], row["reward"], row["loss"]) for row in steps] == [(n, n / 8, n / 8) for n in range(2, 12)]
    assert [row["step"] for row in evaluations] == [2, 6, 10]
