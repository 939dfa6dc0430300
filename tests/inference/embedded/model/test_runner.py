import random

import pytest
import torch
from transformers import AttentionInterface

from inference.embedded.engine.sampling import Distribution
from inference.embedded.model.attention import IMPLEMENTATION
from inference.embedded.model.runner import Runner
from inflight_common.errors import ConfigError
from tests.inference.embedded.harness import (
    DEVICES,
    drain,
    error_against,
    plain_logprobs,
    random_model,
    start_engine,
    submit,
    tokens,
)

pytestmark = pytest.mark.quick

WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4},
    "gemma3_text": WINDOWS,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phimoe": {"sliding_window": 5, "num_local_experts": 4},
    "gpt_oss": {**WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": HYBRID | DELTA,
    "granitemoehybrid": {**HYBRID, "mamba_n_heads": 4, "mamba_d_state": 8, "shared_intermediate_size": 16},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "sliding_window": 5,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 200,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
}


def run_groups(engine):
    """Groups that share part of a prompt and arrive while others run. One prompt takes several steps."""
    rng = random.Random(0)
    instruction, sequences = tokens(rng, 12), []
    for length, temperature in [(1, 1.0), (9, 0.6), (200, 1.0), (30, 1.3)]:
        prompt = instruction + tokens(rng, length)
        for seed in range(3):
            sequences.append(submit(engine, prompt, 3 + 4 * seed, seed, distribution=Distribution(temperature)))
        engine.turn()
    sequences.append(submit(engine, instruction + tokens(rng, 170), prompt_logprobs=0))
    drain(engine)
    return sequences


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logprobs_are_those_of_a_plain_forward_pass(kind, device):
    model = random_model(kind, **ARCHITECTURES[kind])
    sequences = run_groups(start_engine(model, step_tokens=160, device=device))
    assert max(error_against(model, sequence) for sequence in sequences) < 1e-4
    scored = sequences[-1]
    expected = plain_logprobs(model, scored.prompt)
    assert [token.logprob for token in scored.prompt_scores] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_hybrid_model_is_exact_while_slots_and_states_are_evicted(seed):
    rng, model = random.Random(seed), random_model("qwen3_5_text", **HYBRID | DELTA)
    engine, sequences = start_engine(model, cache_tokens=90, step_tokens=rng.choice([7, 32])), []
    for index in range(20):
        earlier = rng.choice(sequences).ids[: rng.choice([5, 30])] if sequences else []
        prompt = earlier + rng.choices([1, 2], k=rng.randint(not earlier, 12))
        scoring = {"prompt_logprobs": 0} if index % 7 == 6 else {}
        sequences.append(submit(engine, prompt, rng.randint(1, 8), index, **scoring))
        for _ in range(rng.randrange(3)):
            engine.turn()
    drain(engine)
    assert max(error_against(model, sequence) for sequence in sequences) < 1e-4
    for scored in sequences[6::7]:
        found = [token.logprob for token in scored.prompt_scores]
        assert found == pytest.approx(plain_logprobs(model, scored.prompt), abs=1e-4)


def test_a_hybrid_model_computes_a_groups_prompt_and_an_earlier_turn_once():
    engine = start_engine(random_model("qwen3_5_text", **HYBRID | DELTA))
    group = [submit(engine, tokens(random.Random(0), 100), 5, seed) for seed in range(4)]
    drain(engine)
    assert 100 < (first_turn := engine.computed_tokens) <= 100 + 4 * 4
    submit(engine, [*group[0].ids, 1, 2, 3], 1)
    drain(engine)
    assert engine.computed_tokens - first_turn == 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_near_float32(dtype, device):
    model = random_model()
    sequences = run_groups(start_engine(model, device=device, dtype=dtype))
    assert 0 < max(error_against(model, sequence) for sequence in sequences) < 0.2


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("mamba", {}, "can't run"),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "neither gated delta nets"),
        ("bloom", {}, "can't run BloomForCausalLM"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("llama", {"max_position_embeddings": 64}, "max_seq_len is 512, .* only up to 64"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(kind, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Runner(random_model(kind, **options), max_seq_len=512)


def test_mixing_tokens_outside_attention_is_noticed_though_the_config_is_silent():
    model = random_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output.cumsum(1))
    with pytest.raises(ConfigError, match="plain attention"):
        Runner(model, max_seq_len=512)


@pytest.mark.parametrize("argument", [{"position_bias": torch.zeros(1)}, {"is_causal": False}, {"dropout": 0.1}])
def test_an_attention_argument_that_is_not_implemented_is_refused(monkeypatch, argument):
    """In bfloat16, comparing results could miss it."""
    model, attend = random_model().bfloat16(), AttentionInterface()[IMPLEMENTATION]
    passing = lambda *tensors, **options: attend(*tensors, **options | argument)  # noqa: E731
    monkeypatch.setitem(AttentionInterface._global_mapping, IMPLEMENTATION, passing)
    with pytest.raises(ConfigError, match=f"`{next(iter(argument))}`"):
        Runner(model, max_seq_len=512)
