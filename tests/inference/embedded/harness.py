"""Engines on tiny random models, turned by the test itself, and a plain forward pass to check them by."""

import copy
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from inference.embedded.engine.loop import Engine
from inference.embedded.engine.sequence import SamplingParams, Sequence
from inference.embedded.model.runner import Runner
from testkit.tiny_model import build_tokenizer

VOCABULARY = 200
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # wide, so that attending to a wrong token shows
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}


def random_model(kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_SHAPE | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)


def start_engine(model, cache_tokens=4096, step_tokens=512, device="cpu", dtype=torch.float32):
    """The engine gets a copy, so `model` stays a reference."""
    served = copy.deepcopy(model).to(device)
    for parameter in served.parameters():  # not the buffers: positions stay in float32, as from_pretrained leaves them
        parameter.data = parameter.data.to(dtype)
    runner = Runner(served, max_seq_len=512)
    runner.step_tokens = step_tokens
    runner.reserve(cache_tokens)
    return Engine(runner)


@cache
def _tokenizer():
    return build_tokenizer().backend_tokenizer


def submit(engine, prompt, max_tokens=4, seed=0, **settings):
    sequence = Sequence(prompt, SamplingParams(max_tokens=max_tokens, **settings), _tokenizer(), lambda: None, seed)
    engine.submit([sequence])
    return sequence


def drain(engine):
    for _ in range(5000):
        engine.turn()
        if not engine.busy:
            return
    raise AssertionError("the engine doesn't finish")


def generate(engine, prompt, **settings):
    sequence = submit(engine, prompt, **settings)
    drain(engine)
    return sequence


def tokens(rng, count):
    return rng.choices(range(1, VOCABULARY), k=count)


def plain_logprobs(model, ids, temperature=1.0):
    """Of `ids[1:]`."""
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


def error_against(model, sequence, start=0):
    """The largest gap between the sampled tokens' log-probabilities, from `start` on, and the model's own."""
    expected = plain_logprobs(model, sequence.ids, sequence.settings.distribution.temperature)
    pairs = zip(sequence.sampled, expected[len(sequence.prompt) - 1 :], strict=True)
    return max(abs(token.logprob - logprob) for token, logprob in list(pairs)[start:])
