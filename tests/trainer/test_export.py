import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, DamagedFileError
from testkit.tiny_model import build_tokenizer
from testkit.workers import caught_warnings
from tests.trainer.support import TEXT, assert_probe_holds, make_config, plain_logprobs, random_groups, write_step
from trainer.export import export
from trainer.loop import train
from trainer.saving.conversion import shares_kept
from trainer.world import World

END, PAD = build_tokenizer().convert_tokens_to_ids(["<|im_end|>", "<|pad|>"])


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_an_export_stands_alone_with_its_chat_template_and_generation_settings(tiny_model, plain_model, tmp_path, lora):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": [5, 6]}))
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}!")
    write_step(run := tmp_path / "run", 1, [random_groups(plain_model, 1, count=2, noise=0)])
    model = {"name": str(base), "chat_template": str(template)}
    config = make_config(None, run, {"lr": 1e-3, "lora": lora}, max_steps=1, model=model)
    train(config, folder := RunFolder.claim(config), World())

    export(run, out := tmp_path / "out")
    next(folder.weights.folder(1).glob("*.safetensors")).write_bytes(b"torn")
    with pytest.raises(DamagedFileError, match="safetensors"):
        export(run, tmp_path / "again")
    shutil.rmtree(base)
    shutil.rmtree(run)

    tokenizer, loaded = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], return_tensors="pt")
    assert tokenizer.decode(loaded.generate(**prompt, max_new_tokens=2)[0]).startswith("a!")
    assert (loaded.generation_config.temperature, loaded.generation_config.eos_token_id) == (0.6, [5, 6, END])
    assert not any(path.name.startswith(("adapter", "inflight", "checksums")) for path in out.iterdir())


@pytest.fixture
def trained(tiny_model, tmp_path):
    """Takes one step from a base that is stored in bfloat16, and that names no end token, as its tokenizer does."""

    def run(trainer, **top):
        model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
        model.config.eos_token_id = None
        model.save_pretrained(base := shutil.copytree(tiny_model, tmp_path / "base"))
        (base / "generation_config.json").unlink()
        write_step(tmp_path / "run", 1, [random_groups(model.float(), 1, count=2, noise=0)])
        config = make_config(base, tmp_path / "run", trainer, max_steps=1, **top)
        train(config, folder := RunFolder.claim(config), World())
        return folder

    return run


def exported(folder, name, **options):
    with caught_warnings() as warnings:
        export(folder.path, out := folder.path.parent / name, **options)
    return out, " ".join(warnings)


def flat(folder):
    return torch.cat([each.float().flatten() for _, each in sorted(load_file(folder / "model.safetensors").items())])


def dtypes(folder):
    return {tensor.dtype for file in folder.glob("*.safetensors") for tensor in load_file(file).values()}


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_an_export_stops_where_replies_ended_in_training(trained, lora):
    envs = [{"id": "a"}, {"id": "b", "sampling": {"stop": ["<|pad|>", "<tool_call>"]}}]
    folder = trained({"lora": lora}, orchestrator={"env": envs, "sampling": {"stop": ["<|pad|>", "Q:"]}})
    assert GenerationConfig.from_pretrained(folder.weights.folder(1)).eos_token_id == [END]
    out, warnings = exported(folder, "out")
    assert "['<tool_call>', 'Q:']" in warnings
    model = AutoModelForCausalLM.from_pretrained(out)
    for token in (END, PAD):
        said = model.generate(torch.tensor([TEXT]), max_new_tokens=3, sequence_bias=[[[token], 100.0]])
        assert said[0, len(TEXT) :].tolist() == [token]


def test_a_merge_keeps_a_small_change_unless_told_otherwise_and_then_says_what_it_lost(trained, tmp_path):
    folder = trained({"lr": 1e-5, "lora": {"rank": 4}}, inference={"dtype": "bfloat16"})

    def logprobs(path):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        return plain_logprobs(model, TEXT[:1], TEXT[1:])[0].detach()

    before = logprobs(tmp_path / "base")
    learned = logprobs(folder.weights.folder(1)) - before
    for name, options, dtype in [
        ("merged", {}, torch.float32),
        ("adapter", {"adapter": True}, torch.bfloat16),
        ("halved", {"adapter": True, "dtype": "float16"}, torch.float16),
    ]:
        out, warnings = exported(folder, name, **options)
        assert (dtypes(out), (out / "adapter_config.json").exists()) == ({dtype}, "adapter" in options)
        assert ("bfloat16" in warnings) == (name == "merged")
        assert (logprobs(out) - before - learned).norm() < 0.05 * learned.norm()
    out, warnings = exported(folder, "rounded", dtype="bfloat16")
    assert dtypes(out) == {torch.bfloat16}
    base, whole, rounded = (flat(tmp_path / name) for name in ("base", "merged", "rounded"))
    kept = float((rounded - base) @ (whole - base) / (whole - base).square().sum())
    assert float(re.search(r"([\d.]+)%", warnings)[1]) == pytest.approx(100 * kept, abs=0.1)
    assert kept < 0.5


def test_a_merge_of_a_large_change_has_the_published_dtype(trained):
    out, warnings = exported(trained({"lr": 1e-2, "lora": {"rank": 4}}, inference={"dtype": "bfloat16"}), "out")
    assert (dtypes(out), warnings) == ({torch.bfloat16}, "")


def test_a_merge_has_the_config_that_was_trained(trained):
    overrides = {
        "vllm": {"args": ["--hf-overrides", '{"rope_parameters": {"rope_type": "default", "rope_theta": 50}}']}
    }
    folder = trained({"lr": 1e-3, "lora": {"rank": 4}}, inference=overrides)
    assert_probe_holds(folder, 1, exported(folder, "out")[0])


def test_narrowing_a_whole_model_is_measured_too(trained, tmp_path):
    folder = trained({"lr": 1e-6})
    out, warnings = exported(folder, "out", dtype="bfloat16")
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    assert 0 < float(re.search(r"([\d.]+)%", warnings)[1]) < 10
    shutil.rmtree(tmp_path / "base")
    assert "unknown" in exported(folder, "unmeasured", dtype="bfloat16")[1]
    with pytest.raises(ConfigError, match="no adapter"):
        exported(folder, "adapter", adapter=True)


def test_the_share_kept_is_of_the_changes_squared_length():
    """Next to 1, bfloat16 is spaced by 2**-7. Next to 0 it holds any power of two."""
    change = torch.tensor([2.0**-10])
    kept = shares_kept([(torch.ones(3), change.expand(3)), (torch.zeros(1), change)])
    assert kept == {"float32": 1, "bfloat16": 0.25, "float16": 1}
    assert shares_kept([(torch.ones(1), torch.zeros(1))])["bfloat16"] == 1
