"""The trainer's benchmark on a GPU, with random weights in the shape of Qwen3-0.6B."""

import tempfile

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from scripts.benchmarks.figure import Figure
from scripts.benchmarks.trainer import Workload, compare
from tests.support.tiny_model import build_tokenizer

WORKLOADS = [
    Workload("GPU, groups of 16, 256 + 32 tokens", 3.5, groups=20, rollouts=16, prompt=256, sampled=32, peer_batch=32),
    Workload("GPU, eight turns", 3.0, groups=4, rollouts=1, prompt=1024, sampled=256, turns=8, peer_batch=1),
    Workload("GPU, nothing shared or padded", 0.95, groups=16, rollouts=1, prompt=1024, sampled=1024),
]


def run() -> list[Figure]:
    if not torch.cuda.is_available():
        return []
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
    config = Qwen3Config(**shape, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as folder:
        Qwen3ForCausalLM(config).save_pretrained(folder)
        build_tokenizer().save_pretrained(folder)
        return [compare(folder, workload, "cuda") for workload in WORKLOADS]
