"""Batches made without an orchestrator, and a slow, plain way to compute what the trainer should."""

import json
import math
import random
import subprocess

import msgspec
import torch
from transformers import AutoModelForCausalLM

from contracts.config import Config
from contracts.records import (
    Body,
    Call,
    EncodedGroup,
    Group,
    Rollout,
    link_calls,
    pack_floats,
    pack_ids,
    unpack_floats,
    unpack_ids,
)
from contracts.store.batches import Batches, Seal
from inflight_common.runtime.process import python_command
from testkit.tiny_model import build_tokenizer
from trainer.learner import Learner
from trainer.model.load import sample_ids
from trainer.world import World

TEXT = sample_ids(build_tokenizer())


def make_config(name, output_dir="unused", trainer=None, **top):
    return Config.model_validate(
        {
            "output_dir": str(output_dir),
            "model": {"name": str(name)},
            "trainer": {"max_grad_norm": 1e9, **(trainer or {})},
            **top,
        }
    )


def plain_logprobs(model, prompt, completion, temperature=1.0):
    """By the model's own forward pass on one sequence. Returns log-probabilities and entropies."""
    logits = model(torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
    table = (logits.float() / temperature).log_softmax(-1)
    return table[range(len(completion)), completion], -(table.exp() * table).sum(-1)


def make_group(model, rollouts, advantages, *, rng=None, noise=0.0, temperature=1.0, masks=False, version=0, **fields):
    """`rollouts`: for each, its calls as (prompt, completion). `noise` moves the sampler away from `model`."""
    rng, calls = rng or random.Random(0), []
    for index, turns in enumerate(rollouts):
        for prompt, completion in turns:
            with torch.no_grad():
                logprobs = plain_logprobs(model, prompt, completion, temperature)[0].tolist()
            call = Call(
                rollout=index,
                prompt_tail=pack_ids(prompt),
                completion_ids=pack_ids(completion),
                logprobs=pack_floats(min(value + rng.gauss(0, noise), 0) for value in logprobs),
                temperature=temperature,
                version=version,
                end_version=version,
                loss_mask=bytes(rng.random() < 0.7 for _ in completion) if masks else None,
            )
            if fields.get("distill_weight"):
                call.teacher_logprobs = pack_floats(-3 * rng.random() for _ in completion)
            calls.append(call)
    summaries = [Rollout(reward=a, advantage=a, start_version=version, end_version=version) for a in advantages]
    fields = {"group_id": 0, "env": "e", "example_id": 0, "lineage": "other", "version": version, **fields}
    body = Body(calls=link_calls(calls), transcripts=[b"[]"] * len(rollouts))
    return EncodedGroup(Group(rollouts=summaries, **fields), msgspec.msgpack.encode(body))


def random_rollouts(rng, count=4, scale=8):
    """Turns that extend their history, cut it back or replace it. Few distinct ids, so branches share by chance."""

    def words(most):
        return [rng.randrange(5, 9) for _ in range(rng.randint(1, most))]

    opening, rollouts = words(2 * scale), []
    for _ in range(count):
        prompt, turns = opening, []
        for _ in range(rng.randint(1, 3)):
            turns.append((prompt, words(scale)))
            history = prompt + turns[-1][1]
            prompt = history[: rng.choice([None, None, rng.randrange(len(history))])] + words(scale)
        rollouts.append(turns)
    return rollouts


def random_groups(model, seed, count=3, scale=8, noise=0.1, **fields):
    rng = random.Random(seed)
    return [
        make_group(
            model,
            random_rollouts(rng, scale=scale),
            [rng.gauss(0, 1) for _ in range(4)],
            rng=rng,
            noise=noise,
            temperature=[1.0, 0.6][index % 2],
            masks=index % 3 == 2,
            group_id=index,
            **fields,
        )
        for index in range(count)
    ]


def learner_gradients(learner, chunks, world=None, step=2):
    """The gradient of each update that a real step makes, and the step's metrics. `learner` may be a config for one."""
    learner, gradients = Learner(learner, world or World(), TEXT) if isinstance(learner, Config) else learner, []

    def record(*_):
        # NCCL can't gather a gradient that was offloaded.
        found = {name: weight.grad.to(learner.policy.device) for name, weight in learner.optimizer.weights.items()}
        gradients.append({name: getattr(g, "full_tensor", g.clone)().cpu() for name, g in found.items()})

    learner.optimizer.adamw.register_step_pre_hook(record)
    return gradients, learner.learn(step, chunks)


def relative_error(found, expected):
    """Over all tensors at once."""
    assert found.keys() == expected.keys()
    found, expected = (
        torch.cat([torch.as_tensor(each[name]).flatten() for name in sorted(expected)]) for each in (found, expected)
    )
    assert expected.norm() > 0
    return ((found - expected).norm() / expected.norm()).item()


def write_step(run, step, chunks, ends_epochs=None):
    batches = Batches(run / "batches")
    for index, groups in enumerate(chunks):
        batches.write_chunk(step, index, groups)
    batches.write_seal(Seal(step=step, chunks=len(chunks), groups=sum(map(len, chunks)), ends_epochs=ends_epochs))


def start_trainer(model, run, settings, torchrun=None, **options):
    """The real command. `settings` has dotted keys. With a list of its flags, it runs under `torchrun`."""
    path = run.with_suffix(".toml")
    values = {"output_dir": str(run), "model.name": str(model), "trainer.cpu_threads": 1, **settings}
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    words = ["trainer"] if torchrun is None else ["torch.distributed.run", *torchrun, "-m", "trainer"]
    return subprocess.Popen(
        python_command(*words, str(path)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def default_gradient(model, groups):
    """The default loss, written out: every call on its own, through the model's own forward pass."""
    model.zero_grad()
    total, count = 0, 0
    for encoded in groups:
        body = encoded.decode_body()
        for call, prompt in zip(body.calls, body.prompts(), strict=True):
            if (rollout := encoded.group.rollouts[call.rollout]).masked:
                continue
            found, _ = plain_logprobs(model, unpack_ids(prompt), unpack_ids(call.completion_ids), call.temperature)
            for index, (pi, mu) in enumerate(zip(found, unpack_floats(call.logprobs), strict=True)):
                if call.loss_mask is None or call.loss_mask[index]:
                    advantage, shift = rollout.advantage, math.exp(pi.item()) - math.exp(mu)
                    if call.teacher_logprobs:
                        advantage += encoded.group.distill_weight * (
                            unpack_floats(call.teacher_logprobs)[index] - pi.item()
                        )
                    keep = not ((advantage > 0 and shift > 0.2) or (advantage < 0 and shift < -0.2))
                    total, count = total - keep * advantage * (pi - mu).exp() + 0.001 * (pi - mu) ** 2, count + 1
    (total / count).backward()
    return {name: weight.grad.cpu().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def assert_probe_holds(folder, version, path=None, tolerance=1e-4):
    """The files load in transformers, and give what the trainer computed."""
    probe = folder.weights.manifest(version).probe
    model = AutoModelForCausalLM.from_pretrained(path or folder.weights.folder(version), dtype=torch.float32)
    found = plain_logprobs(model, probe.ids[:1], probe.ids[1:])[0]
    torch.testing.assert_close(found, torch.tensor(probe.logprobs), atol=tolerance, rtol=0)
