"""The server's benchmark at a size for a GPU."""

import torch

from scripts.benchmarks.gpu_model import random_model
from scripts.benchmarks.server import Workload, compare
from testkit.figure import Figure

WORKLOADS = {
    # The server and its two peers each keep a KV cache on the one GPU: about 20, 21 and 11 GiB of an H100's 80.
    "cuda": Workload(groups=8, group_size=16, prompt_tokens=(128, 512), most_tokens=256),
    "cpu": Workload(groups=2, group_size=4, prompt_tokens=(16, 32), most_tokens=16),  # a rehearsal
}


def measure(device: str) -> list[Figure]:
    with random_model(device) as folder:
        return compare("gpu_server", folder, WORKLOADS[device], with_vllm=False)


def run() -> list[Figure]:
    return measure("cuda") if torch.cuda.is_available() else []
