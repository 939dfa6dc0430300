from contracts.store import files
from inflight_common.runtime.stopping import stop
from tests.trainer.test_loop import run_trainer, write_steps
from trainer.learner import Learner


def test_a_stop_in_mid_step_checkpoints_the_step_before_and_changes_no_bit(
    tiny_model, plain_model, tmp_path, monkeypatch
):
    settings, backward, passes = {"trainer": {"micro_batch_tokens": 1}, "max_steps": 3}, Learner.backward, []
    for name in ("calm", "stopped"):
        write_steps(tmp_path / name, plain_model, 3)
    calm = run_trainer(tiny_model, tmp_path / "calm", **settings)

    def spy(self, tree, metrics, *rest):
        backward(self, tree, metrics, *rest)
        passes.append(metrics.step)
        patch.setattr(stop, "requested", metrics.step == 2)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "backward", spy)
        stopped = run_trainer(tiny_model, tmp_path / "stopped", **settings)
    assert passes.count(2) == 1 < passes.count(1)
    assert stopped.weights.versions() == files.numbered(stopped.checkpoints) == [1]
    run_trainer(tiny_model, stopped.path, **settings)
    ours, theirs = ((each.weights.folder(3) / "model.safetensors").read_bytes() for each in (stopped, calm))
    assert ours == theirs
