"""From a worker's groups, through a run folder, to a file of demonstrations."""

import asyncio
import json
from itertools import count

import msgspec
import pandas as pd
import pytest

from contracts.records import Conversation, EncodedGroup, Group, pack_ids
from inflight_common import secrets
from inflight_rl import ConfigError, Env, Run, RunError
from inflight_rl.commands import rollouts
from testkit import ROOT
from testkit.invented_runs import encoded_group, new_folder, write_step
from testkit.messages import names, naming
from testkit.workers import Table, caught_warnings, cut_off, json_lines, make_config, tool_call

pytestmark = [pytest.mark.anyio, pytest.mark.quick]

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"role": "assistant", **tool_call("add", {"a": 1})}
RESULT = {"role": "tool", "tool_call_id": "call-add", "content": "2"}


def user(text):
    return {"role": "user", "content": text}


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def context(text):
    return said(text, weight=0)


@pytest.fixture
def folder(tmp_path):
    return new_folder(tmp_path / "run")


@pytest.fixture
def play(folder, tmp_path):
    """Stores a group of an environment or a rollout function as the next step, and returns its body."""

    async def store(env, script, size=1, **keys):
        env = Env(["q"], rollout=env, rewards=lambda reply: float(reply != "wrong")) if callable(env) else env
        table, step = Table(tmp_path, env, script, **keys), folder.batches.newest() + 1
        played = await table.rollouts(size=size)
        group = Group(group_id=step, env="env", example_id=0, lineage="x", version=0, rollouts=played)
        write_step(folder, step, [EncodedGroup(group, table.scored.body)])
        return table.body

    return store


def exported(folder, *words):
    out = folder.path.parent / "out.jsonl"
    rollouts.main([str(folder.path), "--demonstrations", str(out), *words])
    return json_lines(out)


def messages(folder, *words):
    return [row["messages"] for row in exported(folder, *words)]


def in_turn(*replies):
    remaining = iter(replies)
    return lambda _: next(remaining)


async def ask(example, policy):
    await policy.chat(example["prompt"])


async def add(example, policy):
    history = [*example["prompt"], (await policy.chat(example["prompt"], tools=[ADD])).message]
    await policy.chat([*history, {**RESULT, "tool_call_id": history[-1]["tool_calls"][0]["id"]}], tools=[ADD])


async def test_a_row_has_the_tools_and_template_arguments_that_a_group_stores_once(folder, play, tmp_path):
    thinking = {"enable_thinking": False}
    body = await play(add, [tool_call("add", {"a": 1}), "2"], size=4, sampling={"chat_template_kwargs": thinking})
    assert len(body.options) == 1
    assert body.conversations == [[Conversation(replies=[1, 3], options=0)]] * 4  # with no second copy of the messages
    nested = {"messages": [user("q"), CALL, RESULT, said("2")], "tools": [ADD], "chat_template_kwargs": thinking}
    flat = {"env": "env", "example_id": "0", "reward": 1.0}
    assert exported(folder) == [nested | flat]
    [row] = pd.read_parquet(Run(folder.path).demonstrations(tmp_path / "out.parquet").path).to_dict("records")
    assert {key: json.loads(value) if key in nested else value for key, value in row.items()} == nested | flat


async def test_a_verifiers_environment_with_tools(folder, play):
    from orchestrator.worker.envs.verifiers.adapter import VerifiersEnvironment
    from testkit.envs.calculator import load_environment

    body = await play(VerifiersEnvironment(load_environment()), [tool_call("multiply", {"a": 2, "b": 3}), "6"])
    [row] = exported(folder, "--min-reward", "0")
    assert [(message["role"], message["content"]) for message in row["messages"][2:]] == [
        ("tool", "6"),
        ("assistant", "6"),
    ]
    assert [tool["function"]["name"] for tool in row["tools"]] == ["multiply"]
    assert body.conversations == [[Conversation(replies=[1, 3], options=0)]]


async def test_each_reply_is_trained_once_and_under_the_prompt_that_it_had(folder, play):
    async def wander(example, policy):
        shots = [user("1+1"), said("2"), user("q")]
        first = [*shots, (await policy.chat(shots)).message]
        await asyncio.gather(*(policy.chat([*first, user(way)]) for way in ("left", "right")))
        await policy.chat([user("summary"), said("a"), user("go on")])
        return {"messages": [user("whatever the environment likes to show")]}

    await play(wander, in_turn("a", "b", "c", "d"))
    assert messages(folder) == [
        [user("1+1"), context("2"), user("q"), said("a"), user("left"), said("b")],
        [user("1+1"), context("2"), user("q"), context("a"), user("right"), said("c")],
        [user("summary"), context("a"), user("go on"), said("d")],
    ]


async def test_a_history_that_drops_the_thinking_or_changes_the_tools_is_another_row(folder, play):
    async def forget(example, policy):
        history = [user("q"), said((await policy.chat("q")).content), user("more")]
        history += [(await policy.chat(history)).message, user("add")]
        await policy.chat(history, tools=[ADD])

    await play(forget, in_turn({"content": "a", "reasoning": "hm"}, "b", "c"))
    assert [(row["messages"], row["tools"]) for row in exported(folder)] == [
        ([user("q"), said("a", reasoning="hm")], []),
        ([user("q"), context("a"), user("more"), said("b")], []),
        ([user("q"), context("a"), user("more"), context("b"), user("add"), said("c")], [ADD]),
    ]


async def test_secrets_stay_out_of_what_is_recorded(folder, play, monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", {"key-1234567"})

    async def leak(example, policy):
        await policy.chat("use key-1234567", tools=[{"name": "get", "description": "sends key-1234567"}])
        return {"messages": [user("q")]}

    await play(leak, ["a"])
    assert json.dumps(exported(folder)).count("[secret]") == 2


async def test_what_is_left_out_is_counted(folder, play, tmp_path, logged):
    async def hang(example, policy):
        await policy.chat("q")
        await asyncio.sleep(60)

    async def prefill(example, policy):
        await policy.chat([user("q"), said("It is")])

    async def complete(example, policy):
        await policy.complete("q")

    def with_new_ids(request, ids=count()):  # noqa: B008
        return (
            "2"
            if request["messages"][1:]
            else {"tool_calls": [{**CALL["tool_calls"][0], "id": str(next(ids))}], "content": None}
        )

    await play(ask, in_turn("a", "wrong", "wrong", cut_off("b"), "a"), size=5)
    await play(hang, ["c"], rollout_timeout_s=0.05, timeout_reward=1.0)
    await play(prefill, in_turn(" d"))
    await play(complete, ["e"])
    await play(add, with_new_ids, size=3)
    result = Run(folder.path).demonstrations(tmp_path / "out.jsonl")
    assert (result.written, result.rollouts, len(json_lines(result.path))) == (2, 11, 2)
    assert result.left_out == {"below_reward": 2, "truncated": 1, "timed_out": 1, "not_chat": 2, "duplicate": 3}
    assert names(logged[-1], "2 demonstrations", "2 of 11", "2 below", "1 truncated", "1 timed out", "3 exactly")
    assert Run(folder.path).demonstrations(result.path, min_reward=0, step=1).written == 2
    assert len(exported(folder, "--step", "2:")) == 1


async def test_with_nothing_to_write_the_old_file_stays_and_the_best_reward_is_named(folder, play, tmp_path):
    await play(ask, in_turn("a"))
    await play(ask, in_turn("wrong", "wrong", cut_off("b")), size=3)
    before = exported(folder)
    with pytest.raises(RunError, match=naming("best reward is 1.0", "1.5", "4 below", "Lower --min-reward")):
        exported(folder, "--min-reward", "1.5")
    with pytest.raises(RunError, match=naming("1 truncated", "max_tokens")):
        exported(folder, "--step", "2")
    assert json_lines(tmp_path / "out.jsonl") == before


async def test_the_least_reward_is_by_default_the_runs_pass_reward(folder, play, tmp_path):
    await play(ask, in_turn("a", "wrong"), size=2)
    folder.record_config(make_config(folder.path, [{"id": "env"}], eval={"pass_reward": 0}))
    assert [row["reward"] for row in exported(folder)] == [1, 0]


def test_a_run_folder_of_the_first_format_gives_demonstrations(tmp_path):
    run = Run(ROOT / "tests" / "fixtures" / "format_1" / "run")
    result = run.demonstrations(tmp_path / "out.jsonl", min_reward=0)
    transcripts = [row["messages"] for row in run.rollouts() if not row["truncated"]]
    assert all(row["messages"] in transcripts for row in json_lines(result.path))


def test_an_earlier_releases_rollouts_are_written_only_where_they_are_certain(folder, tmp_path):
    def stored(env, transcript, *prompts):
        encoded = encoded_group(len(groups), env, 0, [(transcript, 1.0, {})])
        body = encoded.decode_body()
        body.calls = [msgspec.structs.replace(body.calls[0], prompt_tail=pack_ids(ids)) for ids in prompts]
        groups.append(EncodedGroup(encoded.group, msgspec.msgpack.encode(body)))

    groups, two_turns = [], [user("q"), said("a"), user("more"), said("b")]
    stored("tools", [user("q"), said("2")], [1])  # it was offered them too
    stored("tools", [user("q"), CALL, RESULT, said("2")], [1], [1, 2])
    stored("shots", two_turns, [1])
    stored("turns", two_turns, [1], [1, 2])
    stored("rewritten", two_turns, [1], [2, 2])
    write_step(folder, 1, groups)
    write_step(folder, 2, groups[1:2])
    with caught_warnings() as warnings:
        result = Run(folder.path).demonstrations(tmp_path / "out.jsonl", step=1)
    shots = [user("q"), context("a"), user("more"), said("b")]
    assert [row["messages"] for row in json_lines(result.path)] == [shots, two_turns]
    assert result.left_out == {"unknown_tools": 2, "unknown_turns": 1}
    assert names(warnings[0], "2 of them", "did not record tools")
    with pytest.raises(RunError, match=naming("tools are unknown", "rl eval --demonstrations")):
        exported(folder, "--step", "2")


def test_conversations_that_do_not_fit_their_group_are_named(folder):
    encoded = encoded_group(7, "env", 0, [([user("q"), said("a")], 1.0, {})])
    body = msgspec.structs.replace(encoded.decode_body(), conversations=[[Conversation(replies=[1], options=3)]])
    write_step(folder, 1, [EncodedGroup(encoded.group, msgspec.msgpack.encode(body))])
    with pytest.raises(RunError, match=naming("group 7", "conversations")):
        exported(folder)


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        ("--demonstrations a.csv", ["a.csv", ".jsonl"]),
        ("--demonstrations run/run.json/a.jsonl", ["can't write", "--demonstrations"]),
        ("--demonstrations a.jsonl --min-reward nan", ["nan", "number"]),
        ("--demonstrations a.jsonl --output b.jsonl", ["Remove --output"]),
        ("--demonstrations a.jsonl", ["no batch yet"]),
        ("--min-reward 1", ["Add --demonstrations"]),
    ],
)
def test_mistakes_name_their_fix(folder, tmp_path, monkeypatch, words, facts):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=naming(*facts)):
        rollouts.main(["run", *words.split()])
