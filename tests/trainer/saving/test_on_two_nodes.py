"""Two nodes of two ranks under hybrid sharding, with files so small that a tiny model needs many."""

import shutil
from collections import Counter
from itertools import groupby
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from contracts.store.folder import RunFolder
from contracts.store.saving import unfinished_bytes
from tests.trainer.ranks import on_ranks, training
from tests.trainer.support import assert_probe_holds, make_config, random_groups, write_step
from trainer.saving import publish, shards
from trainer.saving.writer import BackgroundWriter
from trainer.world import World

CHECKPOINT_FILE_BYTES = 20_000


def watched_training(world, config):
    """For each rank: its gathers and its copies to the host in order, and the progress that each file showed."""
    events, progress = [], []

    def noting(event, function):
        return lambda tensor: events.append(event) or function(tensor)

    def settle(writer, path, settle=BackgroundWriter.settle):
        progress.append(unfinished_bytes(config.output_dir))
        settle(writer, path)

    with (
        patch.object(shards, "FILE_BYTES", CHECKPOINT_FILE_BYTES),
        patch.object(publish, "FILE_BYTES", 1000),
        patch.object(publish, "_to_host", noting("copy", publish._to_host)),
        patch.object(DTensor, "full_tensor", noting("gather", DTensor.full_tensor)),
        patch.object(BackgroundWriter, "settle", settle),
    ):
        training(world, config)
    return world.all_gather((events, progress))


def timeouts(world):
    groups = [*world.mesh.get_all_groups(), world.host_group]
    return [group._get_backend(world.device).options._timeout.total_seconds() for group in groups]


@pytest.fixture(scope="module")
def config(family, tmp_path_factory):
    model, run = AutoModelForCausalLM.from_pretrained(family("qwen3_moe")), tmp_path_factory.mktemp("run")
    model.config.num_hidden_layers = 6  # so that every rank has several files to publish
    folder = shutil.copytree(family("qwen3_moe"), tmp_path_factory.mktemp("deep") / "model")
    settings = model.config.to_dict()
    settings.pop("layer_types", None)
    AutoModelForCausalLM.from_config(type(model.config)(**settings)).save_pretrained(folder)
    write_step(run, 1, [random_groups(AutoModelForCausalLM.from_pretrained(folder), 1, 1, noise=0)])
    return make_config(folder, run, {"lr": 1e-3}, max_steps=1)


@pytest.fixture(scope="module")
def found(config):
    return on_ranks({"training": (watched_training, config), "timeouts": (timeouts,)}, ranks=2, nodes=2)


def tensors(folder):
    return {path.name: load_file(path) for path in folder.glob("*.safetensors")}


def test_every_group_has_our_timeout(found):
    assert found["timeouts"] == [120] * 3


def test_all_ranks_write_equal_parts_of_a_checkpoint_in_bounded_files(found, config):
    written = Counter()
    for name, file in tensors(RunFolder(config.output_dir).checkpoint(1)).items():
        size = sum(each.nbytes for each in file.values())
        assert size <= CHECKPOINT_FILE_BYTES
        written[name[len("shard_")]] += size
    weights = list(AutoModelForCausalLM.from_pretrained(config.model.name).parameters())
    assert written.total() == sum(12 * each.numel() + 4 for each in weights), "nothing is written twice"
    assert written == pytest.approx(dict.fromkeys("0123", written.total() / 4), rel=0.05)


def test_a_save_shows_progress_with_every_file(found, config):
    for _, progress in found["training"]:
        assert len(set(progress)) == len(progress) > 4
    assert unfinished_bytes(config.output_dir) == 0


def test_a_nodes_ranks_copy_to_the_host_together_and_gather_only_what_they_publish(found, config):
    def gathers_before_copies(events):
        return [len(list(run)) for event, run in groupby(events) if event == "gather"]

    rounds = [gathers_before_copies(events) for events, _ in found["training"]]
    assert rounds[0] == rounds[1]
    assert rounds[2] == rounds[3]
    assert len(rounds[0]) > 1
    weights = list(AutoModelForCausalLM.from_pretrained(config.model.name).parameters())
    assert sum(rounds[0]) + sum(rounds[2]) == len(weights)
    assert_probe_holds(RunFolder(config.output_dir), 1)


def test_one_rank_resumes_from_their_checkpoint(found, config, tmp_path):
    folder = RunFolder(shutil.copytree(config.output_dir, tmp_path / "run"))
    write_step(folder.path, 2, [])  # an empty step publishes the checkpoint as it is
    training(World(), config.model_copy(update={"output_dir": folder.path, "max_steps": 2}))
    before, after = (
        {name: each for file in tensors(folder.weights.folder(step)).values() for name, each in file.items()}
        for step in (1, 2)
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
