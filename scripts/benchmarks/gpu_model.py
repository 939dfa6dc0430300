"""The model of the GPU benchmarks, which needs no download."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from testkit.tiny_model import build_tokenizer

_SHAPES = {
    "cuda": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128},
    "cpu": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 30_000},
}


@contextmanager
def random_model(device: str) -> Iterator[str]:
    """A folder with random weights in the shape of Qwen3-0.6B. For a rehearsal on the CPU it is tiny."""
    config = Qwen3Config(**_SHAPES[device], num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        build_tokenizer().save_pretrained(folder)
        yield folder
