"""The benchmark `trainer` on a hybrid model: four layers as wide as Qwen3.5-0.8B's, with random weights."""

import tempfile
from dataclasses import replace

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scripts.benchmarks import trainer
from testkit.figure import Figure

_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,  # three gated delta nets and one with attention
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def run() -> list[Figure]:
    tokenizer = AutoTokenizer.from_pretrained(trainer.MODEL)
    settings = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **_SHAPE)
    workload = replace(trainer.WORKLOADS[0], name=f"hybrid, {trainer.WORKLOADS[0].name}", target=3.0)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return [trainer.compare(folder, workload, "cpu")]
