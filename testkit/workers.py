"""Two ways to run an environment without a trainer: in real workers, and in this process against a script."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import anyio
import msgspec
import pytest
from loguru import logger

from contracts.config import Config
from contracts.records import Body, Route
from contracts.store.processes import Processes
from inflight_common.errors import leaf_errors
from orchestrator.protocol.activity import BOARD_BYTES
from orchestrator.protocol.messages import Ended, Failed, RunRollout, SetRoutes
from orchestrator.protocol.replies import Completion
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.driver import Driver
from orchestrator.scheduling.policies import scheduling_policy
from orchestrator.scheduling.servers.fleet import Fleet
from orchestrator.scheduling.workers.pool import WorkerPool, worker_settings
from orchestrator.worker.activity import Activity
from orchestrator.worker.calls.policy import RecordingPolicy
from orchestrator.worker.calls.routing import Router, Served
from orchestrator.worker.envs.interface import RunFacts
from orchestrator.worker.groups import Groups
from testkit.runs import merged


def make_config(folder, envs, model="scripted", max_seq_len=256, **orchestrator):
    defaults = {"batch_size": 8, "rollouts_per_example": 2, "max_staleness": 0, "sampling": {"max_tokens": 3}}
    model = {"name": str(model), "max_seq_len": max_seq_len}
    orchestrator = {**merged(defaults, orchestrator), "env": envs}
    return Config.model_validate({"output_dir": folder, "max_steps": 1, "model": model, "orchestrator": orchestrator})


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@contextmanager
def caught_warnings():
    warnings = []
    sink = logger.add(lambda line: warnings.append(line.record["message"]), level="WARNING")
    try:
        yield warnings
    finally:
        logger.remove(sink)


@dataclass
class Step:
    groups: list  # encoded, as they were scored
    metrics: dict
    warnings: list
    failures: list  # the lines of failures.jsonl

    def of(self, env):
        return [encoded for encoded in self.groups if encoded.group.env == env]


def collect_step(folder, server, envs, meanwhile=None, **settings):
    """One step's groups, from the real scheduler, driver and workers. `meanwhile(processes)` runs beside them."""
    config = make_config(folder, envs, getattr(server, "model", "sleeper"), **settings)
    groups, closings, registry = [], [], Processes(folder / "processes")

    async def collect():
        sealed, envs = anyio.Event(), config.orchestrator.env

        def write(transaction, _):
            groups.extend([transaction.group] if transaction.group else [])
            closings.extend(transaction.closings)
            if closings:
                sealed.set()

        pool = WorkerPool(
            config, envs, [], key=getattr(server, "key", ""), lineage=None, logs=folder, registry=registry
        )
        async with pool.running(), anyio.create_task_group() as tasks:
            fleet = Fleet([server.url], 0, pool.set_routes)
            fleet.servers[server.url].model, fleet.servers[server.url].version = config.model.name, 0
            fleet.announce()
            lanes = [LaneSpec(env.label, pool.loaded(env.label, False).train_examples, env) for env in envs]
            driver = Driver(
                config,
                "",
                Scheduler(scheduling_policy(config.orchestrator), lanes, seed=0, max_steps=1),
                pool,
                fleet,
                write,
            )
            tasks.start_soon(driver.run_timers)
            driver.handle(events.VersionServed(0))
            if meanwhile:
                await meanwhile(registry)
            await sealed.wait()
            tasks.cancel_scope.cancel()

    with caught_warnings() as warnings:
        try:
            anyio.run(collect)
        except ExceptionGroup as group:
            raise leaf_errors(group)[0] from None
    return Step(groups, closings[0].metrics, warnings, json_lines(folder / "failures.jsonl"))


def policy_on(server, folder, max_seq_len=256, evaluation=False, lineage=None, **sampling):
    """One rollout's handle on a real server. `sampling` may hold what a config allows only in an evaluation."""
    config = make_config(folder, [{"id": "env"}], server.model, max_seq_len, sampling={"max_tokens": 200})
    settings = worker_settings(config, config.orchestrator.env[0], 0, True, server.key, lineage, folder)
    servers = Router(settings, pytest.fail)
    servers.set_routes(SetRoutes([Route(server.url, server.model, 0, 0)], []))
    job = {"group_id": 0, "group_size": 1, "index": 0, "example": 0, "evaluation": evaluation, "server": None}
    policy = RecordingPolicy(servers, settings, RunRollout(min_version=0, max_version=None, **job), needs_ids=False)
    policy.sampling = msgspec.structs.replace(policy.sampling, **sampling)
    return policy


def tool_call(name, arguments):
    function = {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": f"call-{name}", "type": "function", "function": function}]}


def cut_off(text):
    """A reply that reached max_tokens."""
    return {"content": text, "finish_reason": "length"}


class ScriptedServers:
    """`script` is a function of the request, or the replies of a conversation. A reply may be an error to raise.

    Its token ids are the bytes of the reply, and each call has a version and log-probabilities of its own.
    """

    opened_thinking = ""  # by its chat template

    def __init__(self, script):
        self.requests = []
        self._script = script

    async def call(self, path, request, failover):
        self.requests.append(request)
        number = len(self.requests)
        await asyncio.sleep(0)
        if callable(self._script):
            reply = self._script(request)
            reply = await reply if asyncio.iscoroutine(reply) else reply
        else:
            reply = self._script[sum(message["role"] == "assistant" for message in request.get("messages", []))]
        if isinstance(reply, Exception):
            raise reply
        message = {"role": "assistant", **(reply if isinstance(reply, dict) else {"content": reply})}
        ids = list((message["content"] or "\0").encode())
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-number - i / 64 for i in range(len(ids))]}}
        choice |= {"message": message} if "messages" in request else {"text": reply}
        choice["finish_reason"] = message.pop("finish_reason", "tool_calls" if "tool_calls" in message else "stop")
        completion = msgspec.convert({"choices": [choice], "prompt_token_ids": [1, number]}, Completion)
        completion.opened_thinking = self.opened_thinking
        return Served(completion, number, number)

    async def count(self, request, failover):
        return sum(len(message["content"]) for message in request["messages"])


class Table:
    """Plays groups of one environment as a worker does, but in this process. `keys` are those of its config."""

    def __init__(self, folder, env, script=("a",) * 99, model="scripted", max_retries=0, **keys):
        config = make_config(folder, [{"id": "env", **keys}], model, max_retries=max_retries)
        self.settings = worker_settings(config, config.orchestrator.env[0], 0, True, "", None, folder)
        self.env, self.servers, self.retries = env, ScriptedServers(script), []
        self._folder, self._group_ids = Path(folder), count()
        env.configure(RunFacts(str(model), None, 256, 10, self.settings.score))

    async def play(self, example=0, size=1, evaluation=False):
        """The scored group, or its first failure."""
        reports, group_id = asyncio.Queue(), next(self._group_ids)
        activity = Activity(bytearray(BOARD_BYTES))
        activity.watch(asyncio.get_running_loop())

        def report(message):
            if isinstance(message, Ended):
                groups.score_alone(message)
            (self.retries.append if getattr(message, "kind", "") == "scoring_retry" else reports.put_nowait)(message)

        examples = dict.fromkeys((False, True), self.env.examples(held_out=False))
        groups = Groups(self.env, examples, self.settings, self.servers, activity, report)
        job = {"group_id": group_id, "group_size": size, "example": example, "evaluation": evaluation, "server": None}
        for index in range(size):
            groups.run(RunRollout(index=index, min_version=0, max_version=None, **job))
        try:
            for ending in [await reports.get() for _ in range(size)]:
                if not isinstance(ending, Ended):
                    return ending
            groups.score(group_id)
            return await reports.get()
        finally:
            await groups.close(5)

    async def rollouts(self, *arguments, **options):
        """Also sets `scored` and `body`."""
        self.scored = await self.play(*arguments, **options)
        assert not isinstance(self.scored, Failed), self.scored.summary + "\n" + self.scored.traceback
        self.body = msgspec.msgpack.decode(self.scored.body, type=Body)
        return self.scored.rollouts

    async def rollout(self, *arguments, **options):
        return (await self.rollouts(*arguments, **options))[0]

    async def failure(self, *arguments, **options):
        outcome = await self.play(*arguments, **options)
        assert isinstance(outcome, Failed), outcome
        return outcome

    def kept(self, name):
        return json_lines(self._folder / f"{name}.jsonl")
