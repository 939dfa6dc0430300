from testkit.runs import rl, rl_lines, write_config


def test_with_top_p_the_trainer_matches_the_server_on_fresh_tokens(tiny_model, tmp_path):
    orchestrator = {"max_staleness": 0, "sampling": {"top_p": 0.8, "top_k": 40, "temperature": 0.7}}
    trainer = {"algorithm": {"loss": "score_centering", "entropy_weight": 0.01}}
    rl("train", write_config(tmp_path, tiny_model, orchestrator=orchestrator, trainer=trainer))
    rows = rl_lines("metrics", tmp_path / "run")
    assert [row["logprob_gap_max"] < 1e-3 for row in rows] == [True] * 3
    calls = [call for rollout in rl_lines("rollouts", tmp_path / "run", "--tokens") for call in rollout["calls"]]
    places = [place for call in calls for place in zip(call["completion_ids"], call["kept_ids"], strict=True)]
    assert all(token in kept and len(kept) < 40 for token, kept in places)
    assert any(len(kept) > 1 for _, kept in places)
