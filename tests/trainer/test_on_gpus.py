"""CUDA, NCCL and FlexAttention against the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from contracts.store.folder import RunFolder
from tests.trainer.ranks import gradients, on_ranks
from tests.trainer.support import (
    assert_probe_holds,
    make_config,
    random_groups,
    relative_error,
    start_trainer,
    write_step,
)
from trainer.world import World

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900), pytest.mark.parametrize("device", ["cuda"])]

RANKS = 2 if torch.cuda.device_count() > 1 else 1
CASES = [
    ("llama", {"dtype": "float32"}),
    ("gemma2", {"dtype": "float32"}),
    ("qwen3_moe", {"dtype": "float32"}),
    ("qwen3", {"dtype": "float32", "compile": True}),
    ("qwen3", {"dtype": "float32", "cpu_offload": True}),
    ("qwen3", {"dtype": "bfloat16"}),
    ("qwen3", {"dtype": "bfloat16", "lora": {}}),
]


@pytest.fixture(autouse=True)
def fsdp_even_for_one_rank(monkeypatch):
    monkeypatch.setenv("INFLIGHT_ALWAYS_SHARD", "1")


def skip_offload_on_the_cpu(offload, device):
    if offload and device == "cpu":
        pytest.skip("there is no GPU to offload from")


@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_gradients_are_those_of_the_cpu(family, name, settings, device):
    skip_offload_on_the_cpu(settings.get("cpu_offload"), device)
    groups = random_groups(AutoModelForCausalLM.from_pretrained(family(name)), 0, scale=60)
    (expected,), _ = gradients(World(), make_config(family(name), trainer={"lora": settings.get("lora")}), [groups])
    job = gradients, make_config(family(name), trainer={"layout": "tree", **settings}), [groups]
    (found,), _ = on_ranks({"only": job}, RANKS, device=device)["only"]
    assert relative_error(found, expected) < (0.1 if settings["dtype"] == "bfloat16" else 5e-3)


@pytest.mark.parametrize("offload", [False, True])
def test_the_command_trains_publishes_and_resumes(tiny_model, plain_model, tmp_path, offload, device):
    skip_offload_on_the_cpu(offload, device)
    run = tmp_path / "run"
    for step, ranks in enumerate((RANKS, 1), 1):
        write_step(run, step, [random_groups(plain_model, step, noise=0)])
        settings = {"max_steps": step, "trainer.ranks": ranks, "trainer.lr": 1e-3, "trainer.cpu_offload": offload}
        trainer = start_trainer(tiny_model, run, settings)
        output = trainer.communicate()[0]
        assert trainer.returncode == 0, output
        assert f"x {device}" in output
        assert "FlexAttention does not work" not in output
        assert RunFolder(run).weights.manifest(step).dtype == ("bfloat16" if device == "cuda" else "float32")
        assert_probe_holds(RunFolder(run), step, tolerance=0.1)
