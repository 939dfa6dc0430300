import math
import shutil
from types import SimpleNamespace

import pytest

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.errors import DiskFullError
from orchestrator.scheduling.disk_space import check_disk_space, estimate, tensor_shapes
from testkit.workers import caught_warnings

pytestmark = pytest.mark.quick

SHAPES = {"embed.weight": [100, 10], "layers.0.q_proj.weight": [20, 10], "layers.0.up_proj.weight": [40, 10], "n": [10]}


def configured(model="m", **keys):
    base = {"output_dir": "run", "model": {"name": str(model), "max_seq_len": 10}, "inference": {"dtype": "bfloat16"}}
    return Config.model_validate(base | keys)


def test_each_count_has_the_one_being_written_and_ends_with_the_run():
    need = estimate(configured(max_steps=1000, keep={"checkpoint_every": 100, "batches": 5}), SHAPES)
    assert (need.weights, need.weights_each, need.checkpoints, need.checkpoint_each) == (3, 2 * 1610, 13, 12 * 1610)
    assert need.batches == 2 * 10 + configured().orchestrator.max_staleness + 1
    assert need.least == 3 * 2 * 1610 + 3 * 12 * 1610
    short = estimate(configured(max_steps=2), SHAPES)
    assert (short.weights, short.checkpoints, short.batches, short.least) == (2, 1, 2, 2 * 2 * 1610 + 12 * 1610)
    assert estimate(configured(keep={"weights": "all"}), SHAPES).saved == math.inf


@pytest.mark.parametrize(("modules", "parameters"), [(None, 4 * (30 + 50)), (["q_proj"], 4 * 30)])
def test_lora_needs_room_for_its_adapter_alone(modules, parameters):
    config = configured(trainer={"lora": {"rank": 4, "target_modules": modules}})
    assert estimate(config, SHAPES).checkpoint_each == 12 * parameters


def test_shapes_come_from_one_file_or_from_shards_and_a_bad_file_gives_none(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    for folder in (tiny_model, tmp_path / "sharded"):
        assert sum(map(math.prod, tensor_shapes(str(folder)).values())) == model.num_parameters()
    (tmp_path / "model.safetensors").write_bytes(b"\xff" * 20)
    assert tensor_shapes(str(tmp_path)) == {}


def test_a_disk_that_may_fill_gets_a_warning_and_one_that_must_is_refused(tiny_model, tmp_path, monkeypatch):
    config, folder = configured(tiny_model, max_steps=100, keep={"weights": "all"}), RunFolder(tmp_path)
    need = estimate(config, tensor_shapes(str(tiny_model)))

    def warnings_with(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        with caught_warnings() as warnings:
            check_disk_space(config, folder)
        return "".join(warnings)

    assert warnings_with(2**30) == ""
    assert "may fill" in (warning := warnings_with(need.least))
    assert "100 weight folders of" in warning
    with pytest.raises(DiskFullError, match=r"too small.*3 checkpoints of 1\.3 MiB.*\[keep\]"):
        warnings_with(need.least - 1)
    (folder.checkpoints / "step_10").mkdir(parents=True)
    (folder.checkpoints / "step_10" / "state").write_bytes(b"1")
    assert "may fill" in warnings_with(need.least - 1)  # what a resumed run holds already counts as room
