"""Against TRL's own reward functions, and the helper through which its OpenEnv examples generate."""

import importlib
import subprocess
import sys
from functools import partial
from types import ModuleType

import pytest
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from contracts.records import Call, pack_floats, pack_ids
from inflight_rl.env import Env
from orchestrator.worker.envs.plain.alignment import loss_masks
from testkit.workers import caught_warnings

pytestmark = pytest.mark.anyio
CHAT = [{"prompt": [{"role": "user", "content": "Think."}], "solution": "a"}]


async def test_trl_s_reward_functions_score_a_group(table):
    replies = iter(["<think>hm</think>a", "a"])
    played = table(
        Env(CHAT, rewards=[think_format_reward, get_soft_overlong_punishment(20, 4)]), lambda _: next(replies)
    )
    thinking, blunt = await played.rollouts(size=2)
    assert list(thinking.components.values()) == [1.0, (16 - 18) / 4]
    assert (thinking.reward, blunt.reward) == (0.5, 0.0)


async def test_a_reward_gets_what_trl_gives_it_once_for_the_group(table):
    seen = []

    async def reward(completions, log_metric, log_extra, **columns):
        seen.append({"completions": completions, **columns})
        log_metric("size", len(completions))
        log_extra("verdict", ["good", "bad"])
        return [1.0, 0.0]

    played = table(Env([{"prompt": "Say a.", "solution": "a"}], rewards=reward))
    rollouts = await played.rollouts(size=2)
    [given] = seen
    state = given.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (0, 10)
    assert given == {
        "prompts": ["Say a."] * 2,
        "completions": ["a"] * 2,
        "completion_ids": [[97]] * 2,
        "solution": ["a"] * 2,
    }
    assert rollouts[1].components == {"size": 2, "reward": 0}
    assert [row["notes"] for row in played.kept("judges")] == [["verdict: good"], ["verdict: bad"]]


async def test_none_means_that_a_reward_does_not_apply_only_if_it_says_so_of_the_whole_group(table):
    def giving(*values):
        return lambda completions, **_: list(values)

    rollouts = await table(Env(CHAT, rewards={"other": giving(None, None), "own": giving(1, 2)})).rollouts(size=2)
    assert [each.components for each in rollouts] == [{"own": 1}, {"own": 2}]
    for values, cause in [((None, None), "no reward function"), ((1, None), "returned None"), ((1,), "gave 1 scores")]:
        assert cause in (await table(Env(CHAT, rewards=giving(*values))).failure(size=2)).summary


@pytest.fixture
def generate_rollout_completions(tmp_path, monkeypatch):
    """From the last series of TRL that ships it, under another name, beside the installed release."""
    install = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target", tmp_path / "older"]
    subprocess.run([*install, "trl==0.29.1"], check=True)
    monkeypatch.setitem(sys.modules, "older_trl", package := ModuleType("older_trl"))
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    package.__path__ = [str(tmp_path / "older" / "trl")]
    return importlib.import_module("older_trl.experimental.openenv").generate_rollout_completions


def two_turns(generate_rollout_completions, prompts, trainer):
    """As TRL's Wordle example: a try that is thrown away, then two turns with feedback between them."""
    tokenizer, rows = trainer.processing_class, {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for prompt in prompts:
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        _, first = generate_rollout_completions(trainer, [text, text])
        [second] = generate_rollout_completions(trainer, [prompt], generation_overrides={"temperature": 0.1})
        rows["prompt_ids"].append(first["prompt_ids"])
        rows["completion_ids"].append([*first["completion_ids"], 97, 98, *second["completion_ids"]])
        rows["logprobs"].append([*first["logprobs"], 0.0, 0.0, *second["logprobs"]])
        rows["env_mask"].append([1, 1, 1, 0, 0, 1, 0, 1])
    return {**rows, "won": [0.25] * len(prompts), "bonus": trainer.args.max_completion_length}


async def one_turn(prompts, trainer):
    prompt_ids, ids, logprobs, *_ = await trainer.vllm_generation.generate([[5, 6]], None, 1)
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": [[top[0] for top in logprobs[0]]]}


async def test_rollout_func_trains_the_recorded_calls_under_its_env_mask(
    table, tiny_model, generate_rollout_completions
):
    def reward(completions, completion_ids, won, bonus, **_):
        assert completion_ids == [[97, 98, 99, 97, 98, 97, 98, 99]]
        assert completions[0][0]["role"] == "assistant"
        return [won[0] + bonus[0]]

    env = Env(CHAT, rollout_func=partial(two_turns, generate_rollout_completions), rewards=reward)
    played = table(env, ["abc"], tiny_model, sampling={"temperature": 0.7})
    with caught_warnings() as warnings:
        rollout = await played.rollout()
    assert (rollout.reward, rollout.start_version, rollout.end_version) == (3.25, 1, 3)
    calls = [(call.loss_mask, call.version, call.temperature) for call in played.body.calls]
    assert calls == [(b"\0\0\0", 1, 0.7), (None, 2, 0.7), (b"\1\0\1", 3, 0.7)]
    assert {request["temperature"] for request in played.servers.requests} == {0.7}
    assert played.servers.requests[0]["prompt"].startswith("<|im_start|>user\nThink.")
    assert ["own temperature" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("evaluation", [False, True])
async def test_an_async_rollout_func_gets_ids_in_an_evaluation_too(table, tiny_model, evaluation):
    env = Env(CHAT, rollout_func=one_turn, rewards=lambda completion_ids, **_: [len(completion_ids[0])])
    played = table(env, ["abc"], tiny_model)
    assert (await played.rollout(evaluation=evaluation)).reward == 3
    assert [(request["prompt"], request["return_token_ids"]) for request in played.servers.requests] == [([5, 6], True)]


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ({"prompt_ids": [[1]], "completion_ids": [[7]], "logprobs": [[-1.0]]}, "did not sample"),
        ({"prompt_ids": [[1]] * 2, "completion_ids": [[7]] * 2, "logprobs": [[-1.0]] * 2}, "2 rows of prompt_ids"),
        ({"prompt_ids": [[1]], "completion_ids": [[7]], "logprobs": [[-1.0]], "env_mask": [[1, 1]]}, "env_mask of 2"),
        ({"completion_ids": [[7]]}, "dict with prompt_ids"),
    ],
)
async def test_what_the_policy_did_not_sample_is_never_trained(table, tiny_model, output, cause):
    env = Env(CHAT, rollout_func=lambda prompts, trainer: output, rewards=think_format_reward)
    assert cause in (await table(env, model=tiny_model).failure()).summary


def test_text_that_looks_like_a_call_s_is_told_apart_by_its_log_probabilities():
    fixed = {"rollout": 0, "prompt_tail": b"", "temperature": 1.0, "version": 0, "end_version": 0}
    calls = [Call(completion_ids=pack_ids([4, 5, 6]), logprobs=pack_floats([-n, -n, -n]), **fixed) for n in (1, 2)]
    ids, logprobs = [4, 5, 6, 4, 5, 4, 5], [0.0, 0.0, 0.0, -2.0, -2.0, 0.0, 0.0]
    assert loss_masks(calls, ids, logprobs, [1] * 7) == {0: [0, 0, 0], 1: [1, 1, 0]}
