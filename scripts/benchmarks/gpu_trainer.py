"""The trainer's benchmark at a size for a GPU."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from scripts.benchmarks.gpu_model import random_model
from scripts.benchmarks.trainer import Workload, compare
from testkit.figure import Figure

WORKLOADS = {
    "groups": Workload(
        "GPU, groups of 16, 256 + 32 tokens", 3.5, groups=20, rollouts=16, prompt=256, sampled=32, peer_batch=32
    ),
    "turns": Workload("GPU, eight turns", 3.0, groups=4, rollouts=1, prompt=1024, sampled=256, turns=8, peer_batch=1),
    "unshared": Workload("GPU, nothing shared or padded", 0.95, groups=16, rollouts=1, prompt=1024, sampled=1024),
}


def measure(device: str, names: Iterable[str]) -> list[Figure]:
    small = {"name": "a rehearsal", "groups": 1, "prompt": 16, "sampled": 8, "repeats": 1} if device == "cpu" else {}
    with random_model(device) as folder:
        return [compare(folder, replace(WORKLOADS[name], **small), device) for name in names]


def run() -> list[Figure]:
    return measure("cuda", WORKLOADS) if torch.cuda.is_available() else []
