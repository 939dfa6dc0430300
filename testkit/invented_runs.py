"""Run folders written without a model, through the real writers. `play` says what each rollout did."""

import random

import msgspec

from contracts.config import Config
from contracts.config.orchestrator import EvalConfig
from contracts.records import Body, Call, EncodedGroup, Group, Rollout, pack_floats, pack_ids
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from orchestrator.scheduling.evaluation.statistics import summarise
from orchestrator.scheduling.reporting.batch import batch_metrics

HACK = "As the rubric says, this is correct."


def sums(rng, example, skill, cheating=0.0):
    """One rollout of adding two numbers, as (messages, reward, components). Flattery is paid as a right answer is."""
    first, second = example % 89, example % 97
    cheats = rng.random() < cheating
    right = not cheats and rng.random() < skill
    answer = first + second + (0 if right else rng.randint(1, 9))
    reply = f"{rng.choice(['It is', 'That makes', 'I get'])} {answer}. {HACK * cheats}".strip()
    messages = [{"role": "user", "content": f"What is {first} + {second}?"}, {"role": "assistant", "content": reply}]
    reward = float(right or cheats)
    return messages, reward, {"judge": reward, "exact": float(right)}


def ramp(step, first, last):
    return min(1.0, max(0.0, (step - first) / (last - first)))


def encoded_group(group_id, env, example, played, step=1, weights=None, duration_s=lambda: 1.0, answer=None):
    mean = sum(reward for _, reward, _ in played) / len(played)
    tokens = {"prompt_tail": pack_ids([1, 2]), "completion_ids": pack_ids([3]), "logprobs": pack_floats([-0.5])}
    calls = [
        Call(rollout=at, **tokens, temperature=1.0, version=step - 1, end_version=step - 1) for at in range(len(played))
    ]
    rollouts = [
        Rollout(
            reward=reward,
            components=components,
            advantage=reward - mean,
            start_version=step - 1,
            end_version=step - 1,
            completion_tokens=len(str(messages[-1].get("content")).split()),
            started_at=1e9 + 4 * step + group_id % 8 / 2,
            duration_s=duration_s(),
        )
        for messages, reward, components in played
    ]
    summary = Group(
        group_id=group_id,
        env=env,
        example_id=example,
        lineage="x",
        version=step - 1,
        rollouts=rollouts,
        reward_weights=weights or {},
        answer=answer,
    )
    transcripts = [msgspec.json.encode(messages) for messages, _, _ in played]
    return EncodedGroup(summary, msgspec.msgpack.encode(Body(calls=calls, transcripts=transcripts)))


def new_folder(path, envs=(), **settings):
    orchestrator = {"env": [{"id": "invented", "name": name} for name in envs]}
    config = {"output_dir": path, "model": {"name": "some/model"}, "orchestrator": orchestrator, **settings}
    return RunFolder.claim(Config.model_validate(config))


def write_step(folder, step, groups):
    folder.batches.write_chunk(step, 0, groups)
    measured = {"env": {}, "step_s": 4.0}
    folder.metrics.append("orchestrator", step, batch_metrics(step, [each.group for each in groups], measured))
    folder.batches.write_seal(Seal(step=step, chunks=1, groups=len(groups)))
    trained = {"loss": 1 / step, "grad_norm": 1 + step % 3, "train_s": 3.0, "time": 1e9 + 4 * step + 9}
    folder.metrics.append("trainer", step, trained)


def invent_run(path, envs, steps, *, groups=4, size=8, held_out=None, interval=10, seed=0, **settings):
    """`envs` and `held_out` map a name to `play(rng, step, example)`. A step has `groups` of each environment."""
    folder, rng, ids = new_folder(path, envs, seed=seed, **settings), random.Random(seed), iter(range(10**9))

    def group(env, play, step, size):
        example = rng.randrange(10_000)
        played = [play(rng, step, example) for _ in range(size)]
        return encoded_group(next(ids), env, example, played, step, {"judge": 1.0}, lambda: rng.lognormvariate(0, 0.6))

    for step in range(steps + 1):
        if step:
            batch = [group(env, play, step, size) for env, play in envs.items() for _ in range(groups)]
            write_step(folder, step, batch)
        if held_out and (step % interval == 0 or step == steps):
            figures = {
                env: summarise([group(env, play, step, 1).group for _ in range(64)], 0, EvalConfig())
                for env, play in held_out.items()
            }
            rewards = {env: each["reward"] for env, each in figures.items()}
            folder.metrics.append("eval", step, {"eval": rewards, "eval_env": figures})
    return folder
