"""The trace against real tensors, and the start-up check's formula against the trace."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from testkit.model_shapes import shape_folder
from tests.trainer.support import make_config
from trainer.fit.allocations import Allocations
from trainer.fit.trace import GPU, traced_peak
from trainer.model.load import skeleton
from trainer.model.memory import MemoryEstimate, shards_of


@pytest.mark.parametrize(
    ("name", "tokens", "trainer"),
    [
        ("Qwen/Qwen3-32B", 32768, {"ranks": 8}),
        ("Qwen/Qwen3-30B-A3B", 16384, {"ranks": 8, "nodes": 2}),
        ("Qwen/Qwen3-8B", 8192, {"lora": {}}),
        ("Qwen/Qwen3-8B", 512, {"ranks": 4, "micro_batch_tokens": 512, "algorithm": {"kl_weight": 0.1}}),
        ("Qwen/Qwen3-8B", 8192, {"cpu_offload": True}),
        ("Qwen/Qwen3-0.6B", 2048, {"dtype": "float32"}),
        ("meta-llama/Llama-3.1-8B", 8192, {"ranks": 8, "activation_checkpointing": False}),
    ],
)
def test_the_formula_is_within_5_percent_of_the_trace(tmp_path, name, tokens, trainer):
    model = {"name": str(shape_folder(name, tmp_path, num_hidden_layers=3)), "max_seq_len": tokens}
    config = make_config("", trainer=trainer, model=model)
    assert MemoryEstimate(skeleton(config), config, shards_of(config), GPU).peak() == pytest.approx(
        traced_peak(config), rel=0.05
    )


@pytest.mark.quick
def test_the_count_is_that_of_torchs_allocator():
    def step():
        layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
        scratch = torch.empty(2**18)
        scratch.untyped_storage().resize_(0)  # as FSDP does
        layers(torch.ones(4096, 256)).square().sum().backward()

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        step()
    changes = sorted((each.start_ns(), each.nbytes()) for each in profiled.profiler.kineto_results.events())
    expected = torch.tensor([size for _, size in changes]).cumsum(0).max().item()
    with torch._subclasses.FakeTensorMode(), (allocations := Allocations()).counting():
        step()
    assert allocations.peak == pytest.approx(expected, rel=0.01)
    assert allocations.live == 0
