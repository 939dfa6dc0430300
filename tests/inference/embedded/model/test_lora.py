import pytest
from peft import LoraConfig, get_peft_model

from inference.embedded.model.lora import read_adapter
from inflight_common.errors import ConfigError
from tests.inference.embedded.harness import DEVICES, drain, error_against, random_model, start_engine, submit

pytestmark = pytest.mark.quick


def save_adapter(model, folder, **options):
    config = LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    adapted = get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}), ("gpt2", {"fan_in_fan_out": True})],
)
def test_an_adapter_and_the_base_are_served_side_by_side(kind, options, device, tmp_path):
    base, adapted = random_model(kind), save_adapter(random_model(kind), tmp_path, **options)
    engine = start_engine(base, device=device)
    adapter = read_adapter(engine.runner.model, str(tmp_path))
    sequences = [submit(engine, [5, 6, 7, 8], adapter=choice) for choice in (adapter, None, adapter)]
    drain(engine)
    for model, sequence in zip((adapted, base, adapted), sequences, strict=True):
        assert error_against(model, sequence) < 1e-4
    assert error_against(base, sequences[0]) > 1e-2


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ({}, {"use_dora": True}, "uses use_dora"),
        ({}, {"alpha_pattern": {"q_proj": 1}}, "uses alpha_pattern"),
        ({}, {"modules_to_save": ["norm"]}, "holds .*norm"),
        ({"num_hidden_layers": 3}, {}, "holds .*layers.2"),
        ({"intermediate_size": 16}, {}, "another shape"),
    ],
)
def test_an_adapter_that_would_be_served_in_part_is_refused(shape, options, cause, tmp_path):
    save_adapter(random_model(**shape), tmp_path, **options)
    with pytest.raises(ConfigError, match=cause):
        read_adapter(random_model(), str(tmp_path))
