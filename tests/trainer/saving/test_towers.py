"""Runs from when Qwen3.5 was loaded without its tower, and Gemma 3's was kept in checkpoints, go on as they were."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from contracts.store.folder import RunFolder
from inference.embedded.model.lora import read_adapter
from inference.embedded.model.weights import load_model, reload_weights
from inflight_models import families
from testkit.seeing_families import build_seeing
from tests.trainer.ranks import training
from tests.trainer.support import make_config, plain_logprobs, random_groups, write_step
from trainer.export import export
from trainer.world import World


def assert_gives_probe(model, folder, step):
    probe = folder.weights.manifest(step).probe
    assert plain_logprobs(model, probe.ids[:1], probe.ids[1:])[0].tolist() == pytest.approx(probe.logprobs, abs=1e-4)


@pytest.mark.parametrize(("name", "lora"), [("qwen3_5", None), ("qwen3_5", {"rank": 2}), ("gemma3", None)], ids=str)
def test_an_earlier_run_is_resumed_served_and_exported(name, lora, tmp_path, monkeypatch):
    base, run = build_seeing(name, tmp_path / "model"), tmp_path / "run"
    for step in (1, 2):
        write_step(run, step, [random_groups(AutoModelForCausalLM.from_pretrained(base), step, 1, noise=0)])
    trainer = {"lr": 1e-2, "eps": 1e-3, "lora": lora, "max_logprob_gap": 100}
    config = make_config(base, run, trainer, max_steps=2, checkpoint={"interval": 1})
    with monkeypatch.context() as earlier:
        earlier.setattr(families, "_TEXT_ONLY", {name})
        earlier.setattr("trainer.model.load._choose_towers", lambda *_: None)
        training(World(), config)
    folder, served = RunFolder.open(run), load_model(str(base), torch.float32)
    expected = folder.weights.manifest(2).probe.logprobs
    if lora:
        with read_adapter(served, str(folder.weights.folder(1))).applied():
            assert_gives_probe(served, folder, 1)
    else:
        reload_weights(served, str(folder.weights.folder(1)))
        assert_gives_probe(served, folder, 1)
    export(run, tmp_path / "earlier", step=1, dtype="float32")
    assert_gives_probe(AutoModelForCausalLM.from_pretrained(tmp_path / "earlier"), folder, 1)

    for done in ("weights", "checkpoints"):
        shutil.rmtree(run / done / "step_2")
    shutil.rmtree(run / "batches" / "step_1")  # so that only the checkpoint can bring it back
    training(World(), config)
    assert folder.weights.manifest(2).probe.logprobs == pytest.approx(expected, abs=1e-4)
    export(run, tmp_path / "later", dtype="float32")
    assert_gives_probe(AutoModelForImageTextToText.from_pretrained(tmp_path / "later"), folder, 2)
    assert (tmp_path / "later" / "preprocessor_config.json").exists()
