"""What must not reach a sample's numbers: its neighbours in a row, in a batch, or an adapter that no server has."""

import pytest
import torch

from contracts.records import Group, Rollout
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from orchestrator.scheduling.advantages import assign_advantages
from orchestrator.scheduling.servers.probes import ProbeCheck
from tests.trainer.support import TEXT, make_config, plain_logprobs, random_groups, write_step
from trainer.layout.paths import TokenPath
from trainer.layout.tree import Tree
from trainer.learner import Learner
from trainer.loop import train
from trainer.world import World


def test_altering_the_first_of_two_packed_samples_leaves_the_second_as_it_was(tiny_model, plain_model):
    policy = Learner(make_config(tiny_model, trainer={"layout": "tree"}), World(), TEXT).policy
    second = [20, 21, 22, 23, 24]
    alone = plain_logprobs(plain_model, second[:1], second[1:])[0]
    for first in ([5, 6, 7, 8], [5, 9, 9, 9], [5, 6] * 30, [20, 21, 7, 8]):
        tree = Tree([TokenPath.of_text(first), TokenPath.of_text(second)])
        assert tree.ids[: len(first) - 1].tolist() == first[:-1]  # the last is only a target
        torch.testing.assert_close(policy.score(tree)[0][-4:], alone, atol=1e-5, rtol=0)


def test_a_group_that_lacks_a_rollout_shifts_no_other_groups_baseline():
    def group(number, rewards):
        rollouts = [Rollout(reward=reward, start_version=0, end_version=0) for reward in rewards]
        return Group(group_id=number, env="e", example_id=0, lineage="", version=0, rollouts=rollouts)

    groups = [group(0, [0, 0, 3]), group(1, [10, 10, 14, 14]), group(2, [100, 100, 100, 108])]
    assign_advantages(groups, make_config("m", orchestrator={"env": [{"id": "e"}]}))
    found = [[rollout.advantage for rollout in each.rollouts] for each in groups]
    assert found == [[-1, -1, 2], [-2, -2, 2, 2], [-2, -2, -2, 6]]


def test_servers_that_keep_the_frozen_base_while_lora_trains_are_caught_on_both_sides(
    tiny_model, plain_model, tmp_path
):
    config = make_config(tiny_model, tmp_path, {"lr": 1e-2, "lora": {"rank": 4}}, max_steps=5)
    folder = RunFolder.claim(config)
    for step in range(1, 6):
        write_step(tmp_path, step, [random_groups(plain_model, 0, noise=0, version=step - 1, lineage=folder.lineage)])
    with pytest.raises(RunError, match="sync is dead"):
        train(config, folder, World())
    manifest = folder.weights.manifest(1)
    of_the_base = plain_logprobs(plain_model, manifest.probe.ids[:1], manifest.probe.ids[1:])[0].tolist()
    assert manifest.adapter
    with pytest.raises(RunError, match="does not serve version 1"):
        ProbeCheck("the server").check(manifest, of_the_base)
