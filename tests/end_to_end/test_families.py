import pytest

from testkit.runs import rl, rl_lines, write_config
from tests.trainer.families import build_family


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "granitemoehybrid", "gemma4_text"])
def test_server_and_trainer_agree_as_the_weights_change(name, tmp_path):
    orchestrator = {"max_staleness": 0, "sampling": {"max_tokens": 8}}
    trainer = {"layout": "tree", "algorithm": {"entropy_weight": 0.1}}  # a random model earns no advantage
    model = build_family(name, tmp_path / "model")
    rl("train", write_config(tmp_path, model, orchestrator=orchestrator, trainer=trainer))
    rows = rl_lines("metrics", tmp_path / "run")
    assert [(row["grad_norm"] > 0, row["logprob_gap_max"] < 1e-3) for row in rows] == [(True, True)] * 3
