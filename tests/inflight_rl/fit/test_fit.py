"""`rl fit`: where a config's parts would run, what they need, and what to change."""

import json
import re
from functools import cache

import pytest

from contracts.config import load_config
from inflight_common.errors import ConfigError
from inflight_rl.commands import fit
from inflight_rl.fit.figures import figures_of
from inflight_rl.fit.placement import place
from inflight_rl.fit.suggestions import smallest_change
from testkit import ROOT
from testkit.model_shapes import shape_folder
from testkit.runs import rl
from trainer.fit.__main__ import sizes
from trainer.model.load import skeleton


@pytest.fixture
def placed(tmp_path):
    def make(name, model=None, gpus=None, **settings):
        path = ROOT / "configs" / f"{name}.toml"
        folder = shape_folder(model or load_config(path).model.name, tmp_path)
        words = [f"--{key}={value}" for key, value in {"model.name": folder, **settings}.items()]
        return place(load_config(path, words), gpus)

    return make


def by_formula(placement):
    """A sizer that never traces. The trainer's tests hold the formula against the trace."""
    model = cache(lambda: skeleton(placement.config))
    return lambda config, _: sizes(config, model(), trace=False)


def figures(placement, gpu_gib=80):
    return figures_of(placement, by_formula(placement)(placement.config, False), gpu_gib)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "gpus", "expected"),
    [("1gpu", None, (1, 1, 1)), ("1gpu", 4, (2, 2, 4)), ("8gpu", None, (4, 4, 8)), ("4nodes", None, (16, 16, 32))],
)
def test_the_config_alone_says_which_gpus_train_and_serve(placed, name, gpus, expected):
    placement = placed(name, gpus=gpus)
    assert (placement.trainer_gpus, placement.server_gpus, placement.gpus) == expected


@pytest.mark.quick
def test_more_ranks_than_gpus_are_refused(placed):
    with pytest.raises(ConfigError, match=r"trainer\.ranks"):
        placed("8gpu", gpus=2)


@pytest.mark.quick
def test_the_figures_of_qwen3_8b_are_those_worked_out_on_paper(placed):
    found = figures(placed("8gpu"))
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288) + 2 * 4096 + 2 * 128
    parameters = 36 * layer + 2 * 151936 * 4096 + 4096
    assert found.parameters == parameters
    assert found.trainer_state_gib == pytest.approx(16 * parameters / 4 / 2**30)
    assert found.checkpoint_gib == pytest.approx(12 * parameters / 2**30, rel=0.01)
    assert found.server.kv_bytes_per_token == 36 * 2 * 8 * 128 * 2
    assert found.server.kv_tokens == 4 * int(found.server.kv_cache_gib * 2**30 / (36 * 2 * 8 * 128 * 2))


def test_a_server_on_the_same_gpu_takes_from_the_trainers_room(placed):
    shared, apart = figures(placed("1gpu")), figures(placed("1gpu", gpus=2))
    assert shared.server.server_gib == pytest.approx(0.35 * 80, abs=0.1)
    assert apart.trainer_room_gib - shared.trainer_room_gib == pytest.approx(shared.server.server_gib)


@pytest.mark.parametrize(
    ("name", "model", "settings", "more_gpus", "keys"),
    [
        ("8gpu", None, {"trainer.activation_checkpointing": "false"}, True, {"trainer.activation_checkpointing"}),
        ("8gpu", None, {"trainer.micro_batch_tokens": 131072}, True, {"trainer.micro_batch_tokens"}),
        ("8gpu", None, {"inference.kv_cache_gib": 0.5}, True, {"inference.kv_cache_gib"}),
        ("4nodes", "Qwen/Qwen3-32B", {}, True, {"trainer.sharding"}),
        ("1gpu", "Qwen/Qwen3-8B", {}, True, {"trainer.ranks"}),
        ("1gpu", "Qwen/Qwen3-8B", {}, False, {"trainer.cpu_offload"}),
    ],
)
def test_the_smallest_change_is_found_and_fits(placed, name, model, settings, more_gpus, keys):
    placement = placed(name, model, **settings)
    ask = by_formula(placement)
    before = ask(placement.config, False)
    assert figures_of(placement, before, 80).problems
    change = smallest_change(placement, before, 80, ask, more_gpus)
    assert change.settings.keys() == keys
    assert more_gpus or change.gpus == placement.gpus
    followed = place(placement.with_settings(change.settings).config, change.gpus if name == "1gpu" else None)
    assert not figures(followed).problems


@pytest.mark.parametrize(("column", "name"), [(0, "1gpu"), (1, "8gpu"), (2, "4nodes")])
def test_the_manuals_table_is_up_to_date(placed, column, name):
    page = (ROOT / "docs" / "gpus.md").read_text()

    def row(label):
        cell = re.search(rf"^\| {label}[^|]*\|(.*)", page, re.MULTILINE)[1].split("|")[column]
        return float(re.search(r"[\d,.]+", cell)[0].replace(",", ""))

    found = figures(placed(name))
    assert not found.problems
    assert row("trainer's peak") == pytest.approx(found.trainer_peak_gib, rel=0.05)
    assert row("KV cache, a GPU") == found.server.kv_cache_gib
    assert row("KV cache, for each rollout") == found.server.kv_tokens_per_rollout
    assert (row("host memory"), row("disk")) == (round(found.host_gib), round(found.disk_gib))


def test_the_command_traces_a_model_with_no_weights_and_confirms_its_advice(tmp_path):
    folder = shape_folder("Qwen/Qwen3-8B", tmp_path, num_hidden_layers=1)
    words = [f"--model.name={folder}", "--trainer.micro_batch_tokens=65536", "--gpu-gib=24", "--json"]
    found = json.loads(rl("fit", ROOT / "configs" / "8gpu.toml", *words).stdout)
    assert (found["fits"], found["traced"]) == (False, True)
    (change,) = found["changes"]
    assert (change["fits"], list(change["settings"])) == (True, ["trainer.micro_batch_tokens"])
    assert change["trainer_peak_gib"] <= found["trainer_room_gib"] < found["trainer_peak_gib"]


@pytest.mark.quick
@pytest.mark.parametrize("flag", ["--gpu-gib=0", "--gpu-gib=nan", "--gpus=0"])
def test_impossible_hardware_is_refused(flag):
    with pytest.raises(ConfigError, match="--gpu"):
        fit.main([str(ROOT / "configs" / "1gpu.toml"), flag])
