import asyncio
import math
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial

import pandas as pd
import pytest

from inflight_common.errors import ConfigError
from inflight_rl.env import Env, LimitError
from orchestrator.worker.envs.interface import DeadlineError, PromptTooLongError
from testkit import ROOT
from testkit.messages import naming
from testkit.runs import rl_lines, write_config
from testkit.workers import caught_warnings

pytestmark = [pytest.mark.anyio, pytest.mark.quick]
ROWS = [{"prompt": "Say a.", "answer": "a"}]


def correct(reply, answer):
    return reply == answer


async def test_a_prompt_and_a_reward_are_enough(table):
    played = table(Env(ROWS, rewards=correct))
    rollout = await played.rollout()
    assert (rollout.reward, rollout.components, rollout.calls) == (1.0, {"correct": 1.0}, 1)
    assert played.body.messages(0) == [{"role": "user", "content": "Say a."}, {"role": "assistant", "content": "a"}]


async def _async(example, policy, text="again"):
    example["prompt"] += [(await policy.chat(example["prompt"])).message, {"role": "user", "content": text}]
    return {"last": (await policy.chat(example["prompt"])).text}


def _sync(example, policy):
    example["prompt"] += [policy.chat(example["prompt"]).message, {"role": "user", "content": "again"}]
    return {"last": policy.chat(example["prompt"]).text}


class _Callable:
    async def __call__(self, example, policy):
        return await _async(example, policy)


@pytest.mark.parametrize(
    "rollout",
    [
        _async,
        _sync,
        _Callable(),
        partial(_async, text="again"),
        lambda example, policy: _async(example, policy),
        lambda example, policy: asyncio.run(_async(example, policy)),
    ],
)
async def test_any_callable_is_a_rollout_and_has_the_example_to_itself(table, rollout):
    played = table(Env(ROWS, rollout=rollout, rewards=lambda last, prompt: len(prompt) * (last == "b")), ["a", "b"])
    assert [(each.reward, each.calls) for each in await played.rollouts(size=3)] == [(1.0, 2)] * 3
    assert [message["content"] for message in played.body.messages(2)] == ["Say a.", "a", "again", "b"]


async def test_any_callable_is_a_reward_and_each_is_a_component(table):
    async def turns(messages, answer="unused", **rest):
        return len(messages) + (answer == "a")

    class Constant:
        def __call__(self):
            return asyncio.sleep(0, 5)

    rewards = [turns, Constant(), partial(correct, answer="b"), lambda: 7, lambda: 11, lambda: math.nan]
    played = table(Env(ROWS, rewards=rewards, weights=[2, 1, 1, 0, -1, 0]))
    rollout = await played.rollout()
    assert rollout.components == {"turns": 3, "Constant": 5, "correct": 0, "<lambda>": 7, "<lambda>_2": 11}
    assert rollout.reward == 2 * 3 + 5 - 11
    assert played.scored.reward_weights == {"turns": 2, "Constant": 1, "correct": 1, "<lambda>_2": -1}


@pytest.mark.parametrize("where", ["rollout", "reward"])
async def test_sync_code_blocks_no_other_rollout(table, where):
    everyone = threading.Barrier(40, timeout=30)

    def rollout(example, policy):
        policy.chat("hello")
        return {"place": everyone.wait() if where == "rollout" else None}

    def reward(place):
        return everyone.wait() if place is None else place

    rollouts = await table(Env(ROWS, rollout=rollout, rewards=reward)).rollouts(size=40)
    assert sorted(each.reward for each in rollouts) == list(range(40))


async def test_a_grader_that_sets_a_signal_works_even_if_it_hides_errors(table):
    def grader():
        try:
            signal.signal(signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.SIG_IGN))
        except BaseException:
            return 0.0
        return 1.0

    assert [each.reward for each in await table(Env(ROWS, rewards=grader)).rollouts(size=4)] == [1.0] * 4


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: math.nan, "returned nan"),
        (lambda: None, "returned None"),
        (lambda: "good", "returned 'good'"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda completion: 1, "completion.*prompt, answer, reply"),
    ],
)
async def test_a_reward_that_goes_wrong_is_a_failure_whose_transcript_is_kept(table, reward, cause):
    played = table(Env(ROWS, rewards=reward))
    assert re.search(cause, (await played.failure()).summary)
    [kept] = played.kept("failures")
    assert re.search(cause, kept["cause"])
    assert kept["messages"][-1] == {"role": "assistant", "content": "a"}


async def test_a_rollout_fails_if_it_exits_never_asks_or_hides_a_failed_call(table):
    async def exits(example, policy):
        sys.exit(1)

    async def hides(example, policy):
        await asyncio.gather(policy.chat("hello"), return_exceptions=True)

    for rollout, cause in [(exits, "SystemExit"), (lambda *_: None, "made no call"), (hides, "refused")]:
        played = table(Env(ROWS, rollout=rollout, rewards=lambda: 1), [OSError("refused")])
        assert re.search(cause, (await played.failure()).summary)


async def _endless(example, policy):
    while True:
        example["prompt"] += [(await policy.chat(example["prompt"])).message, {"role": "user", "content": "more"}]


async def test_the_turn_limit_ends_a_rollout_as_truncated_and_it_is_scored(table):
    env = Env(ROWS, rollout=_endless, rewards=lambda reply, state: (reply == "c") + (state is None))
    rollout = await table(env, "abcd", max_turns=3).rollout()
    assert (rollout.calls, rollout.truncated, rollout.reward) == (3, True, 2)


async def test_a_limit_hides_no_other_error(table):
    async def rollout(example, policy):
        with suppress(LimitError):
            await _endless(example, policy)
        raise KeyError("its own")

    assert "its own" in (await table(Env(ROWS, rollout=rollout, rewards=correct), max_turns=1).failure()).summary


@pytest.mark.parametrize(("delayed_s", "outcome"), [(0, "penalty"), (1000, "no_server")])
async def test_a_late_rollout_is_not_penalised_for_what_servers_cost_it(table, delayed_s, outcome):
    async def rollout(example, policy):
        await policy.chat("hello")
        policy._policy.failover.delayed_s = delayed_s
        raise DeadlineError("late")

    ending = await table(Env(ROWS, rollout=rollout, rewards=correct), timeout_reward=-1).play()
    assert getattr(ending, "kind", None) == outcome or (outcome, ending.rollouts[0].reward) == ("penalty", -1)


async def test_the_example_in_the_manual(table):
    manual = (ROOT / "docs" / "environments.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], module := {})
    rollout = await table(module["load_environment"](), ["7", "3"]).rollout()
    assert (rollout.calls, rollout.components) == (2, {"quick": 0.5})


async def test_parallel_calls_count_towards_the_turn_limit(table):
    async def rollout(example, policy):
        replies = await asyncio.gather(*(policy.chat("hello") for _ in range(5)), return_exceptions=True)
        return {"refused": sum(isinstance(reply, LimitError) for reply in replies)}

    rollout = await table(Env(ROWS, rollout=rollout, rewards=lambda refused: refused), max_turns=2).rollout()
    assert (rollout.calls, rollout.reward) == (2, 3)


async def test_there_is_no_turn_limit_but_the_context_which_warns_once(table):
    played = table(Env(ROWS, rollout=_endless, rewards=correct), [*"a" * 50, PromptTooLongError("no room")])
    with caught_warnings() as warnings:
        rollouts = await played.rollouts(size=2)
    assert [(each.calls, each.truncated, each.reward) for each in rollouts] == [(50, True, 1.0)] * 2
    assert len(warnings) == 1
    assert "model.max_seq_len" in warnings[0]


async def test_with_scoring_off_only_evaluations_are_scored(table):
    played = table(Env(ROWS, rewards=correct), score=False, teacher={"url": "http://127.0.0.1:1/v1"})
    played.settings.teacher = None
    assert [(await played.rollout(evaluation=each)).components for each in (False, True)] == [{}, {"correct": 1.0}]


@pytest.mark.parametrize("option", [{"timeout_reward": 0}, {"dynamic_sampling": True}, {"pools": {"easy_reward": 1}}])
def test_with_scoring_off_options_that_need_rewards_are_refused(table, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} .* score = false"):
        table(Env(ROWS), score=False, teacher={"url": "http://127.0.0.1:1/v1"}, **option)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"examples": "questions.csv"}, "examples is a str"),
        ({"examples": [1]}, naming("row", "examples", " int")),
        ({"examples": [{"question": "?"}]}, "no prompt, only question"),
        ({"rewards": [correct], "weights": [1, 2]}, "2 weights for 1 rewards"),
        ({"rewards": [correct], "weights": {"corect": 1}}, "weights names corect"),
        ({"rewards": [correct], "weights": [math.inf]}, "not a finite number"),
        ({"rewards": ["correct"]}, "not a function"),
        ({"rewards": [correct], "weights": [0]}, naming("no reward", "weight")),
        ({"rollout": _sync, "rollout_func": _sync}, "Give one of them"),
    ],
)
def test_mistakes_are_refused_at_the_start(table, arguments, message):
    with pytest.raises(ConfigError, match=message):
        table(Env(**arguments))


def test_what_users_and_workers_import_is_light():
    modules = "inflight_rl.env, orchestrator.worker.__main__, orchestrator.worker.envs.agents.gateway"
    check = f"import sys, {modules}; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout.split())
    assert "inflight_rl.env" in loaded
    assert not loaded & {"numpy", "openai", "psutil", "pydantic", "torch", "transformers", "verifiers"}


def test_a_data_frames_messages_are_listed_as_messages(tmp_path):
    messages = [{"role": "user", "content": "Say a."}]
    pd.DataFrame({"prompt": [messages], "answer": [[1, 2]]}).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "framed.py").write_text(
        "import pandas\nfrom inflight_rl.env import Env\n"
        f"rows = pandas.read_parquet({str(tmp_path / 'rows.parquet')!r})\n"
        "def load_environment(): return Env(rows, rewards=lambda: 1)"
    )
    config = write_config(tmp_path, "model", orchestrator={"env": [{"id": str(tmp_path / "framed.py")}]})
    [row] = rl_lines("examples", config)
    assert (row["prompt"], row["answer"]) == (messages, [1, 2])
