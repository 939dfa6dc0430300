"""--hf-overrides may stretch the context, in the trainer as in vLLM, and change nothing else."""

import json

import pytest
from pydantic import ValidationError
from transformers import AutoConfig

from contracts.config.inference import VllmConfig
from contracts.config.vllm_args import apply_overrides
from inflight_common.errors import ConfigError

pytestmark = pytest.mark.quick

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONG = {"max_position_embeddings": 2048, "rope_parameters": YARN | {"rope_theta": 5e5}}


@pytest.mark.parametrize(
    "args", [["-O3", "--hf-overrides", json.dumps(LONG), "--enforce-eager"], [f"--hf_over={json.dumps(LONG)}"]]
)
def test_overrides_replace_the_models_own_positions(args):
    settings = AutoConfig.for_model("qwen3")
    apply_overrides(settings, VllmConfig(args=args).hf_overrides)
    assert {key: getattr(settings, key) for key in LONG} == LONG


def test_under_text_config_they_are_merged_and_elsewhere_refused_if_vllm_would_ignore_them():
    settings, nested = AutoConfig.for_model("llava"), {"text_config": {"rope_parameters": YARN}}
    theta = settings.text_config.rope_parameters["rope_theta"]
    apply_overrides(settings, VllmConfig(args=["--hf-overrides", json.dumps(nested)]).hf_overrides)
    assert settings.text_config.rope_parameters == YARN | {"rope_theta": theta}
    for model, overrides in (("llava", LONG), ("qwen3", nested)):
        with pytest.raises(ConfigError, match="config lacks"):
            apply_overrides(AutoConfig.for_model(model), overrides)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (['{"num_hidden_layers": 1}'], "num_hidden_layers"),
        (['{"text_config": {"sliding_window": 8}}'], "sliding_window"),
        ([json.dumps({"rope_scaling": YARN})], "only max_position_embeddings and rope_parameters"),
        ([json.dumps({"rope_parameters": YARN})], "rope_theta"),
        (['{"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1}}'], "rope_type"),
        (['{"max_position_embeddings": "many"}'], "whole number"),
        (["{broken"], "one JSON object"),
        ([], "one JSON object"),
        (["{}", "--hf-overrides.num_hidden_layers", "1"], "once"),
    ],
)
def test_anything_else_is_refused(words, cause):
    with pytest.raises(ValidationError, match=cause):
        VllmConfig(args=["--hf-overrides", *words])
