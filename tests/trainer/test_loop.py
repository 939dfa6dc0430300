"""The loop on one rank, in this process: what it publishes, when it ends, and how it resumes."""

import errno
import json
import shutil
import threading

import msgspec
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from contracts.records import pack_ids
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_common.host.disk import full_disk
from testkit.tiny_model import build_tiny_model
from tests.trainer.support import assert_probe_holds, make_config, make_group, random_groups, write_step
from trainer import export
from trainer.learner import Learner
from trainer.loop import train
from trainer.saving import publish
from trainer.world import World

pytestmark = pytest.mark.quick


def run_trainer(name, run, trainer=None, **top):
    config = make_config(name, run, {"lr": 1e-3, **(trainer or {})}, **{"stall_timeout_s": 120, **top})
    folder = RunFolder.claim(config)
    train(config, folder, World())
    return folder


def write_steps(run, model, count):
    for step in range(1, count + 1):
        write_step(run, step, [[group] for group in random_groups(model, step, count=2, noise=0)])


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "qwen3_moe"])
def test_published_weights_have_the_layout_of_the_models_own_files(family, tmp_path, name):
    write_steps(tmp_path, AutoModelForCausalLM.from_pretrained(family(name)), 1)
    folder = run_trainer(family(name), tmp_path, max_steps=1)
    before, after = (load_file(path / "model.safetensors") for path in (family(name), folder.weights.folder(1)))
    assert {key: each.shape for key, each in before.items()} == {key: each.shape for key, each in after.items()}
    assert all(0 < (after[key] - before[key]).abs().max() < 2e-3 for key in before)
    assert_probe_holds(folder, 1)


def test_weights_carry_the_servers_dtype_and_the_chat_template_in_force(tiny_model, plain_model, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}!")
    write_steps(run := tmp_path / "run", plain_model, 1)
    model = {"name": str(tiny_model), "chat_template": str(template)}
    folder = run_trainer(None, run, max_steps=1, inference={"dtype": "bfloat16"}, model=model)
    path = folder.weights.folder(1)
    assert {each.dtype for each in load_file(path / "model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((path / "config.json").read_text())["dtype"] == folder.weights.manifest(1).dtype == "bfloat16"
    assert AutoTokenizer.from_pretrained(path).apply_chat_template([{"content": "a"}], tokenize=False) == "a!"


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_resumed_run_replays_to_the_same_bits_and_publishes_nothing_twice(tiny_model, plain_model, tmp_path, lora):
    settings = {"checkpoint": {"interval": 2}, "keep": {"checkpoints": 2}, "trainer": {"lora": lora}}
    for name in ("calm", "resumed"):
        write_steps(tmp_path / name, plain_model, 5)
    calm = run_trainer(tiny_model, tmp_path / "calm", max_steps=5, **settings)
    resumed = run_trainer(tiny_model, tmp_path / "resumed", max_steps=3, **settings)
    shutil.rmtree(resumed.checkpoints / "step_3")
    shutil.rmtree(resumed.weights.folder(2))
    files.make_folder(leftover := files.staging_path(resumed.weights.folder(4)))
    for _ in range(2):  # the second time, nothing is left to do
        run_trainer(tiny_model, resumed.path, max_steps=5, **settings)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert (resumed.weights.folder(5) / name).read_bytes() == (calm.weights.folder(5) / name).read_bytes()
    assert resumed.weights.versions() == [1, 3, 4, 5]
    assert files.numbered(resumed.checkpoints) == [4, 5]
    assert len((resumed.metrics.path / "trainer.jsonl").read_text().splitlines()) == 5
    assert not leftover.exists()


def test_the_end_of_the_data_ends_the_run_even_with_an_empty_step(tiny_model, plain_model, tmp_path):
    write_step(tmp_path, 1, [random_groups(plain_model, 0, noise=0)], ends_epochs=1)
    write_step(tmp_path, 2, [], ends_epochs=2)
    for _ in range(2):
        folder = run_trainer(tiny_model, tmp_path, orchestrator={"max_epochs": 2})
    assert (folder.weights.versions(), files.numbered(folder.checkpoints)) == ([1, 2], [2])
    assert folder.weights.manifest(2).probe == folder.weights.manifest(1).probe
    assert_probe_holds(folder, 2)


def test_the_next_step_computes_while_weights_are_written_but_waits_to_change_them(
    tiny_model, plain_model, tmp_path, monkeypatch
):
    write_steps(tmp_path, plain_model, 2)
    second_step_computed, save, accumulate, rows = threading.Event(), publish.save_file, Learner.accumulate, []

    def spy(self, groups, metrics):
        normaliser = accumulate(self, groups, metrics)
        if metrics.step == 2 and len(metrics.groups) == 2:
            threading.Timer(0.3, second_step_computed.set).start()
        return normaliser

    def slow_save(*arguments):
        assert second_step_computed.wait(100)
        rows.append(list(RunFolder(tmp_path).metrics.read("trainer")[0]))
        save(*arguments)

    monkeypatch.setattr(Learner, "accumulate", spy)
    monkeypatch.setattr(publish, "save_file", slow_save)
    assert_probe_holds(run_trainer(tiny_model, tmp_path, max_steps=2), 1)
    assert rows == [[1], [1, 2]]


def test_a_full_disk_is_reported_while_the_trainer_waits(tiny_model, plain_model, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_steps(tmp_path, plain_model, 1)
    monkeypatch.setattr(publish, "save_file", no_room)
    with pytest.raises(OSError, match="No space") as raised:
        run_trainer(tiny_model, tmp_path, max_steps=2)
    assert full_disk(raised.value)
    assert not any((tmp_path / "weights").iterdir())


def test_a_batch_that_never_comes_is_named(tiny_model, tmp_path):
    with pytest.raises(RunError, match=r"orchestrator to write .*step_1.*stall_timeout_s"):
        run_trainer(tiny_model, tmp_path, stall_timeout_s=0.1)


def test_a_lost_batch_is_named(tiny_model, plain_model, tmp_path):
    write_steps(tmp_path, plain_model, 1)
    folder = run_trainer(tiny_model, tmp_path, max_steps=1)
    shutil.rmtree(folder.checkpoints)
    shutil.rmtree(folder.batches.path)
    with pytest.raises(RunError, match=r"replay .*step_1, which is gone"):
        run_trainer(tiny_model, tmp_path, max_steps=2)


def test_a_wrong_model_is_caught_even_if_it_earns_no_advantage(tiny_model, tmp_path):
    other = AutoModelForCausalLM.from_pretrained(build_tiny_model(tmp_path / "other", seed=1))
    group = make_group(other, [[([1, 2], list(range(word, word + 20)))] for word in (10, 50)], [0, 0])
    write_step(run := tmp_path / "run", 1, [[group]])
    with pytest.raises(RunError, match="another model or tokenizer"):
        run_trainer(tiny_model, run, max_steps=1)
    assert run_trainer(tiny_model, run, {"max_logprob_gap": 2.0}, max_steps=1).weights.versions() == [1]


def test_a_server_that_keeps_the_base_model_is_caught_unless_the_batches_are_another_runs(
    tiny_model, plain_model, tmp_path
):
    def run(path, lineage=None):
        lineage = lineage or RunFolder.claim(make_config(tiny_model, path)).lineage
        for step in range(1, 4):
            write_step(path, step, [random_groups(plain_model, 0, noise=0, version=step - 1, lineage=lineage)])
        return run_trainer(tiny_model, path, {"lr": 1e-2}, max_steps=3)

    with pytest.raises(RunError, match=r"agreed before.*sync is dead"):
        run(tmp_path / "own")
    assert run(tmp_path / "replay", "another").weights.newest() == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [({"completion_ids": pack_ids([99_999])}, "token id 99999.*tokenizer"), ({"logprobs": b""}, "don't match")],
)
def test_a_call_that_cannot_be_trained_is_explained(tiny_model, plain_model, tmp_path, damage, message):
    group = make_group(plain_model, [[([1], [2])]], [0])
    body = group.decode_body()
    body.calls[0] = msgspec.structs.replace(body.calls[0], **damage)
    group.body = msgspec.msgpack.encode(body)
    write_step(tmp_path, 1, [[group]])
    with pytest.raises(RunError, match=message):
        run_trainer(tiny_model, tmp_path, max_steps=1)


@pytest.mark.parametrize(("name", "lora"), [("qwen3", None), ("qwen3", {"rank": 4}), ("gpt2", {}), ("qwen3_moe", {})])
def test_export_gives_a_plain_model_with_the_trained_probabilities(family, tmp_path, name, lora):
    write_steps(run := tmp_path / "run", AutoModelForCausalLM.from_pretrained(family(name)), 2)
    folder = run_trainer(family(name), run, {"lora": lora}, max_steps=2)
    assert (
        folder.weights.manifest(2).adapter == (not list(folder.weights.folder(2).glob("model*"))) == (lora is not None)
    )
    assert folder.weights.manifest(1).probe != folder.weights.manifest(2).probe
    assert_probe_holds(folder, 2)
    export.export(run, out := tmp_path / "out", step=1)
    assert not list(out.glob("adapter*"))
    assert AutoTokenizer.from_pretrained(out).chat_template
    assert_probe_holds(folder, 1, out)
    with pytest.raises(ConfigError, match="already exists"):
        export.export(run, out)
    with pytest.raises(ConfigError, match="Choose from 1, 2"):
        export.export(run, tmp_path / "new", step=7)
