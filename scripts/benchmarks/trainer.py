"""The trainer's forward and backward pass on SmolLM2-135M, against transformers on padded batches.

Each measurement has a process of its own, so that its peak memory is its own too. That memory is what the pass adds
to the loaded model: gradients, activations and logits. The two sides run at once, on one thread each, and are timed
in CPU seconds, which other work on the machine disturbs far less than it does the clock.
"""

import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import msgspec
import psutil
import torch
from loguru import logger
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from contracts.config import Config
from contracts.records import Body, Call, EncodedGroup, Group, Rollout, link_calls, pack_floats, pack_ids
from inflight_common.host.allocator import keep_freed_memory
from inflight_common.host.network import free_port
from testkit.figure import Figure
from trainer.learner import Learner
from trainer.metrics import TrainingMetrics
from trainer.model.load import load_tokenizer, sample_ids
from trainer.model.resources import peak_flops, peak_memory_bytes
from trainer.world import World

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Calls = list[tuple[list[int], list[int]]]  # a rollout's prompts and completions


@dataclass(frozen=True)
class Workload:
    name: str
    target: float
    groups: int
    rollouts: int
    prompt: int
    sampled: int
    turns: int = 1  # each adds what was sampled, and as many tokens from the environment
    peer_batch: int = 4  # calls in each of the peer's passes; 1 where their lengths differ
    repeats: int = 3

    def draw(self) -> list[list[Calls]]:
        rng = random.Random(0)

        def words(count: int) -> list[int]:
            return rng.choices(range(100, 30_000), k=count)

        def rollout(prompt: list[int]) -> Calls:
            calls = []
            for _ in range(self.turns):
                calls.append((prompt, words(self.sampled)))
                prompt = prompt + calls[-1][1] + words(self.sampled)
            return calls

        return [[rollout(p) for _ in range(self.rollouts)] for p in [words(self.prompt) for _ in range(self.groups)]]


WORKLOADS = [
    Workload("groups of 16, 128 + 16 tokens", 3.5, groups=1, rollouts=16, prompt=128, sampled=16),
    Workload("eight turns", 3.0, groups=1, rollouts=1, prompt=64, sampled=16, turns=8, peer_batch=1),
    Workload("nothing shared or padded", 0.95, groups=2, rollouts=1, prompt=128, sampled=128),
]
Pass = Callable[[list[list[Calls]]], float | None]  # ours returns the FLOPs that it could not do without
Side = Callable[[str, World, int], Pass]


def _config(model: str) -> Config:
    trainer = {"activation_checkpointing": False, "cpu_threads": 1}
    return Config.model_validate({"output_dir": "unused", "model": {"name": model}, "trainer": trainer})


def _ours(model: str, world: World, _: int) -> Pass:
    config = _config(model)
    learner = Learner(config, world, sample_ids(load_tokenizer(config)))

    def run(groups: list[list[Calls]]) -> float:
        learner.accumulate([encode(rollouts) for rollouts in groups], metrics := TrainingMetrics(2))
        learner.optimizer.adamw.zero_grad()
        return metrics.sums["flops"]

    return run


def encode(rollouts: list[Calls]) -> EncodedGroup:
    calls = [
        Call(
            rollout=index,
            prompt_tail=pack_ids(prompt),
            completion_ids=pack_ids(completion),
            logprobs=pack_floats([-10.0] * len(completion)),
            temperature=1.0,
            version=0,
            end_version=0,
        )
        for index, turns in enumerate(rollouts)
        for prompt, completion in turns
    ]
    summaries = [Rollout(reward=1, advantage=1, start_version=0, end_version=0) for _ in rollouts]
    group = Group(group_id=0, env="random", example_id=0, lineage="", version=0, rollouts=summaries)
    body = Body(calls=link_calls(calls), transcripts=[b"[]"] * len(rollouts))
    return EncodedGroup(group, msgspec.msgpack.encode(body))


def _peer(name: str, world: World, batch: int) -> Pass:
    """Plain transformers at its best: calls of one length together, and logits only where they are trained."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(world.device)

    def run(groups: list[list[Calls]]) -> None:
        calls = [call for rollouts in groups for turns in rollouts for call in turns]
        sampled = len(calls[0][1])
        for start in range(0, len(calls), batch):
            ids = torch.tensor([p + c for p, c in calls[start : start + batch]], device=world.device)
            with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
                logits = model(ids, logits_to_keep=sampled + 1, use_cache=False).logits[:, :-1]
            logprobs = logits.float().log_softmax(-1).gather(-1, ids[:, -sampled:, None])
            (logprobs + 10).exp().sum().neg().backward()
        model.zero_grad()

    return run


def _measure(side: Side, model: str, workload: Workload, device: str) -> tuple[float, float, float | None]:
    """Seconds, GiB, and for our side the model FLOPs utilisation."""
    logger.remove()
    disable_progress_bar()
    torch.set_num_threads(1)
    keep_freed_memory()  # for the peer, as the trainer does for itself
    groups, on_gpu = workload.draw(), device == "cuda"

    def clock() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter() if on_gpu else time.process_time()

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with World.joined(_config(model)) as world:
        run = side(model, world, workload.peer_batch)
        resting = torch.cuda.memory_allocated() if on_gpu else psutil.Process().memory_info().rss
        run(groups if on_gpu else [[[([1, 2], [3])]]])  # on a GPU, compiling depends on the shapes
        started = clock()
        flops = run(groups)
        seconds, gib = clock() - started, (peak_memory_bytes(world.device) - resting) / 2**30
        return seconds, gib, flops and flops / seconds / peak_flops(world.device, world.dtype("auto"))


def compare(model: str, workload: Workload, device: str) -> Figure:
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(2 if device == "cpu" else 1, context, max_tasks_per_child=1) as pool:
        results = list(
            pool.map(
                partial(_measure, model=model, workload=workload, device=device), [_ours, _peer] * workload.repeats
            )
        )
    print(f"{workload.name}, (s, GiB, MFU) of us and the peer in turn: {results}", file=sys.stderr, flush=True)
    ours, peer = results[::2], results[1::2]
    details = {
        f"{side}_{unit}": round(statistics.median(values), 3)
        for side, measured in (("our", ours), ("peer", peer))
        for unit, values in zip(("s", "gib", "mfu"), zip(*measured, strict=True), strict=True)
        if None not in values
    }
    ratios = [theirs / own for (own, *_), (theirs, *_) in zip(ours, peer, strict=True)]
    return Figure(f"trainer: {workload.name}", ratios, workload.target, details=details)


def run() -> list[Figure]:
    return [compare(MODEL, workload, "cpu") for workload in WORKLOADS]
