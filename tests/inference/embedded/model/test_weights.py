import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from inference.embedded.model.weights import load_model, reload_weights
from inflight_common.errors import ConfigError
from tests.inference.embedded.harness import DEVICES, random_model

pytestmark = pytest.mark.quick

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def same_weights(served, model):
    return all(torch.equal(tensor.cpu(), model.state_dict()[name]) for name, tensor in served.state_dict().items())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options", "shard"),
    [("llama", {}, "1GB"), ("llama", {"tie_word_embeddings": True}, "20KB"), ("qwen3_moe", EXPERTS, "1GB")],
)
def test_a_reload_replaces_every_tensor_and_needs_its_folder_no_longer(kind, options, shard, device, tmp_path):
    served, new = random_model(kind, **options).to(device), random_model(kind, seed=1, **options)
    new.save_pretrained(tmp_path, max_shard_size=shard)
    reload_weights(served, str(tmp_path))
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert same_weights(served, new)


def test_reloading_leaves_the_first_folder_as_it_was(tmp_path):
    first = random_model()
    first.save_pretrained(tmp_path / "first")
    random_model(seed=1).save_pretrained(tmp_path / "second")
    served = load_model(str(tmp_path / "first"), torch.float32)
    reload_weights(served, str(tmp_path / "second"))
    assert not same_weights(served, first)
    reload_weights(served, str(tmp_path / "first"))
    assert same_weights(served, first)


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name].clone() for name in sorted(tensors)[:-1]}, folder / "model.safetensors")


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("options", "damage", "cause"),
    [
        ({}, cut_short, "can't read .*model.safetensors"),
        ({}, drop_a_tensor, "lacks 1 .*tensors"),
        ({}, empty, "can't load"),
        ({"intermediate_size": 16}, None, "another model"),
        ({"num_hidden_layers": 3}, None, "another model"),
        ({"num_hidden_layers": 1}, None, "another model"),
    ],
)
def test_a_bad_folder_is_named_and_changes_nothing(options, damage, cause, tmp_path):
    served = random_model()
    random_model(seed=1, **options).save_pretrained(tmp_path)
    if damage:
        damage(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        reload_weights(served, str(tmp_path))
    assert same_weights(served, random_model())


def test_untied_weights_are_refused_by_a_tied_model(tmp_path):
    random_model(tie_word_embeddings=False).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="another model"):
        reload_weights(random_model(tie_word_embeddings=True), str(tmp_path))
