import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from contracts.errors import DamagedFileError
from contracts.store.folder import RunFolder
from tests.trainer.support import make_config, random_groups, write_step
from trainer.export import export
from trainer.loop import train
from trainer.world import World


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
    assert (loaded.generation_config.temperature, loaded.generation_config.eos_token_id) == (0.6, [5, 6])
    assert not any(path.name.startswith(("adapter", "inflight", "checksums")) for path in out.iterdir())
