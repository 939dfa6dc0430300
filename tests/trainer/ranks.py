"""Runs functions on real ranks, forked from one import of torch and transformers."""

import multiprocessing
import os
from functools import partial

from contracts.store.folder import RunFolder
from inflight_common.host.network import free_port
from tests.trainer.support import TEXT, learner_gradients, make_config
from trainer.loop import train
from trainer.model.load import load_policy
from trainer.world import World


def on_ranks(jobs, ranks, nodes=1, device="cpu"):
    """Rank 0's result of each `function(world, *arguments)` in the dict `jobs`. Several nodes shard the hybrid way."""
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload([__name__, "peft"])
    size, port = ranks * nodes, free_port()
    with context.Pool(size) as pool:  # leaving it ends the ranks that wait for a failed one
        return dict(pool.imap_unordered(partial(_rank, jobs, ranks, nodes, port, device), range(size)))[0]


def _rank(jobs, ranks, nodes, port, device, rank):
    place = {"RANK": rank, "LOCAL_RANK": rank % ranks, "WORLD_SIZE": ranks * nodes, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    trainer = {"ranks": ranks, "nodes": nodes, "sharding": "hybrid", "cpu_threads": 1}
    with World.joined(make_config("any", trainer=trainer, stall_timeout_s=60)) as world:
        return rank, {name: function(world, *arguments) for name, (function, *arguments) in jobs.items()}


def gradients(world, config, chunks):
    updates, metrics = learner_gradients(config, chunks, world)
    metrics.join(world)
    return [{name: each.numpy() for name, each in update.items()} for update in updates], metrics.row()


def training(world, config):
    train(config, RunFolder.claim(config), world)


def held_share(world, config):
    """Of the weights, the share that this rank stores."""

    weights = list(load_policy(config, world, TEXT).parameters())
    return sum(weight.to_local().numel() for weight in weights) / sum(weight.numel() for weight in weights)
