import json
import shutil

import pytest

from scripts.train_on_vllm import TOLERANCE, check_calls, vllm_overrides
from tests.support.runs import rl, rl_lines, write_config

STEPS = 6


@pytest.fixture
def tied_model(tiny_model, tmp_path):
    """As in most small models, the output head is the embedding, so published weights have no entry for it."""
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tensors = load_file(tiny_model / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    return folder


@pytest.mark.timeout(900)
def test_a_run_trains_against_real_vllm_with_updates_landing_mid_call(tied_model, tmp_path):
    # A few at a time, the long replies of random weights keep the server busy whenever an update arrives.
    # A batch takes six rounds of them and brings one update, so most calls meet none.
    config = write_config(
        tmp_path,
        tied_model,
        max_steps=STEPS,
        orchestrator={
            "batch_size": 16,
            "max_staleness": 2,
            "max_inflight_rollouts": 3,
            "sampling": {"max_tokens": 60, "temperature": 0.8},
            "env": [{"id": "tests.inference.vllm.letters"}],
        },
        inference={"kv_cache_gib": 0.125},
    )
    assert "starting vLLM" in rl("train", config, *vllm_overrides(), timeout=600).stderr
    assert [row["step"] for row in rl_lines("metrics", tmp_path / "run")] == list(range(1, STEPS + 1))
    found = check_calls(tmp_path / "run", str(tied_model))
    assert max(found.gaps) < TOLERANCE < max(found.stale_gaps)
    assert found.switched > 0
