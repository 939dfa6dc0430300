import string

import pytest

from testkit.runs import rl, rl_lines, write_config
from testkit.served import TOLERANCE, check_calls, vllm_overrides
from testkit.tiny_model import LETTERS, build_tiny_model
from testkit.vllm_families import largest_gap
from tests.orchestrator.worker.conftest import look_it_up

STEPS = 6


def tools_or_babble(rng):
    if rng.random() < 0.8:
        return look_it_up(rng)
    return [{"role": "user", "content": rng.choice(LETTERS)}], None, "".join(rng.choices(string.hexdigits, k=70))


@pytest.mark.timeout(900)
def test_a_run_with_tools_trains_against_real_vllm_with_updates_landing_mid_call(tmp_path):
    # As in most small models, the output head is the embedding, so published weights have no entry for it.
    model = build_tiny_model(tmp_path / "model", lesson=tools_or_babble, lesson_steps=200, tied=True)
    # A few at a time, long replies keep the server busy whenever an update arrives.
    # A batch takes six rounds of them and brings one update, so most calls meet none.
    tools = {"id": "tests.orchestrator.worker.tool_users", "name": "tools", "args": {"kind": "verifiers"}}
    config = write_config(
        tmp_path,
        model,
        max_steps=STEPS,
        orchestrator={
            "batch_size": 16,
            "max_staleness": 2,
            "max_inflight_rollouts": 3,
            "sampling": {"max_tokens": 60, "temperature": 0.8},
            "env": [{"id": "tests.inference.vllm.letters", "weight": 3}, tools],
        },
        inference={"kv_cache_gib": 0.125},
        trainer={"lr": 3e-4},
    )
    assert "starting vLLM" in rl("train", config, *vllm_overrides(), timeout=600).stderr
    assert [row["step"] for row in rl_lines("metrics", tmp_path / "run")] == list(range(1, STEPS + 1))
    found = check_calls(tmp_path / "run", str(model))
    assert max(found.gaps) < TOLERANCE < max(found.stale_gaps)
    assert found.switched > 0
    assert max(found.tool_gaps) < TOLERANCE  # verifiers marks its tools `strict`, which asks vLLM for a grammar


@pytest.mark.parametrize("family", ["qwen3_moe", "idefics3"])
def test_experts_and_a_trained_tower_are_exact_after_a_reload(family, tmp_path):
    assert largest_gap(family, tmp_path) < TOLERANCE
