"""What can be known of the CUDA paths with no GPU: devices, collectives, memory, and that the kernels compile."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from contracts.config import load_config
from inflight_rl.fit.placement import place
from testkit.model_shapes import shape_folder
from trainer.fit.trace import GPU
from trainer.model.load import skeleton
from trainer.model.memory import MemoryEstimate, shards_of

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[3]
LAYERS, PASSES = 3, 2  # memory peaks in a layer that has one on either side
CASES = {
    "1gpu": ("1gpu", {}),
    "8gpu": ("8gpu", {}),
    "4nodes": ("4nodes", {}),
    "lora": ("8gpu", {"trainer.lora.rank": 16}),
}


@pytest.fixture(scope="module")
def on_fake_cuda(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "no_driver.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, HERE / "no_driver.c"], check=True
    )

    def run(*words):
        command = [sys.executable, "-P", HERE / "fake_cuda.py", *words]
        done = subprocess.run(command, env={**os.environ, "LD_PRELOAD": str(library)}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.fixture(scope="module")
def steps(on_fake_cuda, tmp_path_factory):
    """For each case, what the formula says it needs, and what its step did."""
    configs, models = {}, tmp_path_factory.mktemp("models")
    for case, (name, settings) in CASES.items():
        config = load_config([ROOT / "configs" / f"{name}.toml", settings])
        folder = shape_folder(config.model.name, models, num_hidden_layers=LAYERS)
        configs[case] = place(config, None).with_settings({"model.name": str(folder)}).config
    found = on_fake_cuda("steps", *(config.as_json() for config in configs.values()))
    needs = [MemoryEstimate(skeleton(config), config, shards_of(config), GPU) for config in configs.values()]
    return dict(zip(configs, zip(needs, found, strict=True), strict=True))


def test_one_gpu_needs_no_collective(steps):
    assert steps["1gpu"][1]["calls"] == {}


@pytest.mark.parametrize("case", ["8gpu", "4nodes"])
def test_a_pass_gathers_each_layer_twice_and_reduces_it_once(steps, case):
    calls = steps[case][1]["calls"]
    assert (calls["allgather"], calls["reduce_scatter"]) == (PASSES * (2 * LAYERS + 1), PASSES * (LAYERS + 1))


def test_gradients_cross_between_nodes_once_a_step_and_not_once_a_pass(steps):
    needs, found = steps["4nodes"]
    assert found["bytes"]["allreduce"] == 4 * needs.parameters // 8
    assert "allreduce" not in steps["8gpu"][1]["calls"]


def test_with_lora_only_the_adapter_is_reduced(steps):
    needs, found = steps["lora"]
    assert found["bytes"]["allreduce"] == 4 * needs.trained
    assert "reduce_scatter" not in found["calls"]


@pytest.mark.parametrize("case", CASES)
def test_the_start_up_checks_formula_is_within_5_percent_on_cuda(steps, case):
    needs, found = steps[case]
    assert needs.peak() == pytest.approx(found["peak"], rel=0.05)


def test_flex_attention_compiles_for_an_h100_and_not_again_after_the_start_up_check(on_fake_cuda):
    found = on_fake_cuda("compile")
    assert found["counts"] == [2, 4, 4, 4], "forward and backward, for one length and then for any"
    for binary in found["binaries"]:
        assert binary["bytes"] > 0
        assert binary["shared"] <= 227 * 1024, "an H100's shared memory for a block"
