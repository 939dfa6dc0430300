"""The server's benchmark at a size for a GPU, with random weights in the shape of Qwen3-0.6B."""

import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from scripts.benchmarks.figure import Figure
from scripts.benchmarks.server import Workload, compare
from tests.support.tiny_model import build_tokenizer


def run() -> list[Figure]:
    if not torch.cuda.is_available():
        return []
    config = Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        build_tokenizer().save_pretrained(folder)
        return compare(
            "gpu_server", folder, Workload(groups=16, group_size=16, prompt_tokens=(128, 512), most_tokens=256)
        )
