"""Each stored format loads on any number of ranks. `checkpoint_format_2` is format 1's step 4, saved by two ranks."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from contracts.store import checked_json, checksums
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from tests.trainer.ranks import on_ranks
from tests.trainer.support import TEXT, make_config
from trainer.learner import Learner
from trainer.saving import shards
from trainer.saving.checkpoints import Checkpoints
from trainer.saving.writer import BackgroundWriter
from trainer.world import World

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = {1: FIXTURES / "format_1/run/checkpoints/step_4", 2: FIXTURES / "checkpoint_format_2"}
TENSORS = {"scalar": torch.tensor(3.0), "short": torch.arange(2.0), "cube": torch.arange(60.0).view(5, 2, 6)}


def run_with(checkpoint, run):
    RunFolder.claim(config := make_config(FIXTURES / "format_1/model", run))
    shutil.copytree(checkpoint, RunFolder(run).checkpoint(4))
    return config


def restored(world, config):
    optimizer = Learner(config, world, TEXT).optimizer
    step, _ = Checkpoints(optimizer, config, RunFolder(config.output_dir), BackgroundWriter(config, world)).restore()
    whole = {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in optimizer.state().items()
    }
    return step, {name: each.numpy() for name, each in whole.items()}


def save_unevenly(world, folder):
    """The last of three ranks holds nothing of `short`."""
    dims = {"short": 0, "cube": 2}
    sharded = {name: distribute_tensor(TENSORS[name], world.mesh, [Shard(dim)]) for name, dim in dims.items()}
    shards.FILE_BYTES = 40
    shards.save_shards(TENSORS | sharded, folder, world, lambda path: None)


def disk_fills_on_the_last_rank(world, folder):
    def on_file(path):
        if world.rank == world.size - 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    try:
        shards.save_shards({str(each): torch.ones(1) for each in range(6)}, folder, world, on_file)
    except OSError as error:
        return error.errno


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    jobs = {version: (restored, run_with(path, tmp_path_factory.mktemp("run"))) for version, path in STORED.items()}
    jobs["uneven"] = save_unevenly, (folder := tmp_path_factory.mktemp("uneven"))
    jobs["full"] = disk_fills_on_the_last_rank, tmp_path_factory.mktemp("full")
    return on_ranks(jobs, ranks=3) | {"uneven": folder}


def loaded(folder, version=shards.FORMAT):
    shards.load_shards(found := {name: torch.zeros_like(each) for name, each in TENSORS.items()}, folder, version)
    return found


@pytest.mark.parametrize("version", STORED)
def test_a_stored_checkpoint_restores_every_bit_on_one_rank_and_on_three(version, on_three_ranks, tmp_path):
    assert json.loads((STORED[version] / "trainer.json").read_text())["format"] == version
    expected = load_file(STORED[1] / "shard_0.safetensors")
    for step, found in (restored(World(), run_with(STORED[version], tmp_path)), on_three_ranks[version]):
        assert step == 4
        torch.testing.assert_close({name: torch.tensor(each) for name, each in found.items()}, expected, rtol=0, atol=0)


def test_uneven_and_empty_shards_load_whole(on_three_ranks):
    folder = on_three_ranks["uneven"]
    assert {path.suffix for path in folder.iterdir()} == {".safetensors"}, "and no pickle"
    torch.testing.assert_close(loaded(folder), TENSORS, rtol=0, atol=0)


def test_one_ranks_full_disk_reaches_the_others_as_it_is(on_three_ranks):
    assert on_three_ranks["full"] == errno.ENOSPC


def test_format_1_is_put_together_from_the_slices_of_several_ranks(tmp_path):
    def write(name, **slices):
        places = {key: {"shape": TENSORS[key].shape, "start": start} for key, (_, start) in slices.items()}
        pieces = {key: piece.contiguous() for key, (piece, _) in slices.items()}
        save_file(pieces, tmp_path / f"{name}.safetensors", {"slices": json.dumps(places)})

    cube = TENSORS["cube"]
    write("shard_0", scalar=(TENSORS["scalar"], []), short=(TENSORS["short"], [0]), cube=(cube[..., :3], [0, 0, 0]))
    write("shard_1", cube=(cube[:2, :, 3:], [0, 0, 3]))
    write("shard_1_1", cube=(cube[2:, :, 3:], [2, 0, 3]))
    torch.testing.assert_close(loaded(tmp_path, 1), TENSORS, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_file_holds_what_torchs_own_writer_would_put_in_it(tmp_path):
    shards.save_shards(TENSORS, tmp_path / "ours", World(), lambda path: None)
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "torch"), save_distributed=True)
    dcp.save(dict(TENSORS), storage_writer=writer, no_dist=True)
    ours, theirs = (safe_open(next((tmp_path / name).iterdir()), "pt").metadata() for name in ("ours", "torch"))
    assert json.loads(ours.pop("DCP_SHARDING_INFO")) == json.loads(theirs.pop("DCP_SHARDING_INFO"))
    assert ours == theirs


@pytest.mark.parametrize(
    "other", [{"short": torch.ones(3)}, {"short": None}, {"short": None, "shorter": torch.ones(2)}], ids=str
)
def test_another_models_checkpoint_is_refused_with_the_tensor_that_differs(tmp_path, other):
    tensors = {name: each for name, each in (TENSORS | other).items() if each is not None}
    shards.save_shards(tensors, tmp_path, World(), lambda path: None)
    with pytest.raises(ConfigError, match="short"):
        loaded(tmp_path)


def test_a_newer_format_is_refused_and_left_in_place(tmp_path):
    config, path = run_with(STORED[2], tmp_path), RunFolder(tmp_path).checkpoint(4)
    (path / "trainer.json").write_bytes(checked_json.line({"format": shards.FORMAT + 1}))
    (path / checksums.NAME).unlink()
    checksums.record(path)
    with pytest.raises(ConfigError, match=f"format {shards.FORMAT + 1}"):
        restored(World(), config)
    assert path.exists()
