import hashlib
import json

import pytest
from safetensors.numpy import load_file

from contracts.config import load_config
from contracts.config.model import check_model
from inflight_common.errors import ConfigError

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))


def written(seed=0, **shape):
    config = load_config({"output_dir": "run", "seed": seed, "model.random": {"layers": 1, "hidden_size": 16, **shape}})
    check_model(config.model)
    return config


def digest(config):
    tensors = load_file(f"{config.model.name}/model.safetensors")
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()[:12]


def test_the_weights_that_stored_runs_began_with_never_change():
    assert digest(written()) == "2a89db3010c2"
    assert digest(written(seed=1)) != digest(written())


def test_a_saved_config_holds_the_shape_and_no_path(tmp_path):
    config = written(seed=3)
    assert str(tmp_path) not in config.as_json() + json.dumps(config.model_dump(mode="json"))
    assert load_config(config.as_written()).model.name == config.model.name


def test_transformers_loads_it_whole_and_any_text_survives_its_tokenizer():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = written(tokens=["Add these: "]).model.name
    model, report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    tokenizer, text = AutoTokenizer.from_pretrained(name), "Add these: 1 ,  ½\n<answer>"
    assert not any(report.values())
    assert (len(tokenizer), tokenizer.eos_token_id) == (model.config.vocab_size, model.config.eos_token_id)
    assert len(ids := tokenizer.encode(text)) == 1 + len("1 ,  ½\n".encode()) + 1
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("model", "cause"),
    [({"name": "a/b", "random": {}}, "Remove one"), ({"random": {"hidden_size": 20}}, "twice the heads")],
)
def test_refusals(model, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config({"output_dir": "run", "model": model})
