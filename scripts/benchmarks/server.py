"""The embedded server, over HTTP, beside transformers' two ways to generate and beside vLLM."""

import asyncio
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import httpx
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
from transformers.utils import logging

from inflight_common.host.allocator import keep_freed_memory
from testkit.figure import Figure
from testkit.servers import running_server
from trainer.model.resources import peak_flops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3
Requests = list[tuple[list[int], int]]

_TARGETS = {"generate": 2.0, "continuous_batching": 1.0, "vllm": 1.0}


class Workload(NamedTuple):
    groups: int
    group_size: int
    prompt_tokens: tuple[int, int]
    most_tokens: int

    def draw(self, seed: int) -> Requests:
        """Prompts, each with the length of its completion: log-normal around a quarter of the most."""
        rng = random.Random(seed)
        prompts = [rng.choices(range(100, 30_000), k=rng.randint(*self.prompt_tokens)) for _ in range(self.groups)]
        return [
            (prompt, min(round(rng.lognormvariate(0, 0.7) * self.most_tokens / 4) + 1, self.most_tokens))
            for prompt in prompts
            for _ in range(self.group_size)
        ]


def run() -> list[Figure]:
    return compare("server", MODEL, Workload(groups=4, group_size=8, prompt_tokens=(32, 96), most_tokens=48))


def compare(name: str, model_name: str, workload: Workload, with_vllm: bool = True) -> list[Figure]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    keep_freed_memory()  # for transformers, as the server does for itself
    on_gpu = torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16 if on_gpu else torch.float32)
    model.to("cuda" if on_gpu else "cpu")
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0, eos_token_id=-1)
    with ExitStack() as stack:
        ways = {
            "server": stack.enter_context(_serving(model_name, "embedded", workload)),
            "generate": partial(_generate, model),
            "continuous_batching": partial(
                _ask_manager, stack.enter_context(_continuous_batching(model_name, model, workload))
            ),
        }
        if with_vllm and not on_gpu:
            ways["vllm"] = stack.enter_context(_serving(model_name, "vllm", workload))
        speeds: dict[str, list[float]] = {way: [] for way in ways}
        for generate in ways.values():
            generate(workload._replace(groups=1, most_tokens=4).draw(REPEATS))  # warms up
        for seed in range(REPEATS):
            requests = workload.draw(seed)
            for way, generate in ways.items():
                speeds[way].append(sum(length for _, length in requests) / _seconds(generate, requests))
            print(", ".join(f"{way} {speeds[way][-1]:.1f}" for way in ways), "tokens/s", file=sys.stderr, flush=True)
    mfu = statistics.median(
        _flops_per_token(model, workload.draw(seed)) * speed for seed, speed in enumerate(speeds["server"])
    ) / peak_flops(model.device, model.dtype)
    return [
        Figure(
            f"{name}: tokens a second, over {peer}",
            [ours / theirs for ours, theirs in zip(speeds["server"], speeds[peer], strict=True)],
            target,
            details={
                **{f"{way}_tokens_per_s": [round(speed) for speed in speeds[way]] for way in ("server", peer)},
                "server_mfu": round(mfu, 4),
            },
        )
        for peer, target in _TARGETS.items()
        if peer in ways
    ]


def _flops_per_token(model: Any, requests: Requests) -> float:
    """Of the matrix products, for each sampled token. A group's prompt counts once, and does not pass the head."""
    body, head = model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()
    body -= 0 if model.config.tie_word_embeddings else head
    prompts = sum(map(len, {tuple(prompt) for prompt, _ in requests}))
    return 2 * (body + head + body * prompts / sum(length for _, length in requests))


@contextmanager
def _serving(model_name: str, backend: str, workload: Workload) -> Iterator[Callable[[Requests], None]]:
    """The server is frozen between its turns, since an idle vLLM spins."""
    settings: dict[str, Any] = {
        "inference.cpu_threads": torch.get_num_threads(),
        "model.max_seq_len": workload.prompt_tokens[1] + workload.most_tokens,
    }
    if backend == "vllm":
        settings["inference.kv_cache_gib"] = 0.5

    def ask(requests: Requests) -> None:
        server.signal_all(signal.SIGCONT)
        asyncio.run(_ask_server(server.url, requests))
        server.signal_all(signal.SIGSTOP)

    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(model_name, folder, backend, settings=settings) as server,
    ):
        yield ask


def _seconds(action: Any, *arguments: Any) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


async def _ask_server(url: str, requests: Requests) -> None:
    """A request for each completion, with ids and log-probabilities, as a run sends them."""
    options = {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    async with httpx.AsyncClient(timeout=600, limits=httpx.Limits(), trust_env=False) as client:
        posts = (
            client.post(f"{url}/completions", json={"prompt": prompt, "max_tokens": length, **options})
            for prompt, length in requests
        )
        for response, (_, length) in zip(await asyncio.gather(*posts), requests, strict=True):
            assert len(response.json()["choices"][0]["token_ids"]) == length


def _generate(model: Any, requests: Requests) -> None:
    """One padded batch, which runs until its longest completion ends."""
    width, longest = max(len(prompt) for prompt, _ in requests), max(length for _, length in requests)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in requests], device=model.device)
    assert model.generate(ids, attention_mask=ids != 0, max_new_tokens=longest).cpu().shape[1] == width + longest


@contextmanager
def _continuous_batching(model_name: str, like: Any, workload: Workload) -> Any:
    """With a model of its own, since it changes the model's attention. Small pages let it share short prompts."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=like.dtype).to(like.device)
    tokens = workload.groups * workload.group_size * (workload.prompt_tokens[1] + workload.most_tokens)
    page = 256 if like.device.type == "cuda" else 16
    # transformers 5.17 lacks the newer name, `page_size`.
    config = ContinuousBatchingConfig(block_size=page, num_blocks=2 * tokens // page, max_batch_tokens=16 * page)
    with model.continuous_batching_context_manager(
        like.generation_config, continuous_batching_config=config
    ) as manager:
        yield manager


def _ask_manager(manager: Any, requests: Requests) -> None:
    for prompt, length in requests:
        manager.add_request(prompt, max_new_tokens=length)
    sampled = sum(len(manager.get_result(timeout=600).generated_tokens) for _ in requests)
    assert sampled == sum(length for _, length in requests)
