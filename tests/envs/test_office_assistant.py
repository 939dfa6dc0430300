import json
import re

import pytest

from orchestrator.worker.envs import discovery
from tests.envs.support import ScriptedPolicy, play, question

pytestmark = [pytest.mark.anyio, pytest.mark.quick]


@pytest.fixture(scope="module")
def env():
    return discovery.load("office-assistant", {"train": 60, "held_out": 0})


def assistant(request):
    """Runs an errand from its wording and the tools' results alone: yields calls, and is sent their results."""

    def free(events):
        return sorted({*range(9, 17)} - {event["hour"] for event in json.loads(events)})

    def named(title, events):
        return next(event for event in json.loads(events) if event["title"] == title)

    if found := re.match(r"(\w+) is away on (.*)\. Cancel", request):
        days = yield [("list_events", {"day": day}) for day in found[2].split(" and ")]
        yield [("cancel_event", {"event_id": e["id"]}) for d in days for e in json.loads(d) if found[1] in e["guests"]]
    elif found := re.match(r'Move "(.*)" from (\w+) to my last free hour on (\w+)', request):
        old, new = yield [("list_events", {"day": day}) for day in found.groups()[1:]]
        yield [("move_event", {"event_id": named(found[1], old)["id"], "day": found[3], "hour": free(new)[-1]})]
    elif found := re.match(r'Book "(.*)" with (\w+) in my first free hour on (\w+)', request):
        (day,) = yield [("list_events", {"day": found[3]})]
        yield [("create_event", {"title": found[1], "day": found[3], "hour": free(day)[0], "guests": [found[2]]})]
    elif found := re.match(r'Email each guest of "(.*)" on (\w+), with the subject "(.*)"', request):
        (day,) = yield [("list_events", {"day": found[2]})]
        addresses = yield [("find_address", {"name": name}) for name in reversed(named(found[1], day)["guests"])]
        yield [("send_email", {"address": address, "subject": found[3]}) for address in addresses]
    else:
        old, new = re.match(r"Give (\w+)'s unfinished tasks to (\w+)", request).groups()
        (tasks,) = yield [("list_tasks", {"owner": old})]
        yield [("assign_task", {"task_id": t["id"], "owner": new}) for t in json.loads(tasks) if not t["done"]]


def replies(example, *afterwards):
    steps, rest = assistant(question(example)), [*afterwards, "Done."]

    def reply(messages):
        since = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=None)
        try:
            return steps.send(since and [message["content"] for message in messages[since + 1 :]])
        except StopIteration:
            return rest.pop(0)

    return reply


async def test_every_errand_can_be_done_with_the_tools_and_each_rollout_has_its_own_office(env):
    for example in env.examples(False):
        assert (await play(env, example, replies(example))).reward == 1, question(example)
        assert (await play(env, example, "Done.")).reward == 0


async def test_one_change_too_many_scores_nothing(env):
    example = env.examples(False)[0]
    stray = [("send_email", {"address": "all@example.com", "subject": "Hello"})]
    assert (await play(env, example, replies(example, stray))).reward == 0


async def test_bad_calls_are_answered_and_change_nothing(env):
    example = env.examples(False)[0]
    bad = [
        ("cancel_event", {"event_id": 1}),
        ("create_event", {"title": "x", "day": "Sunday", "hour": 9, "guests": []}),
        ("create_event", {"title": 3, "day": "Monday", "hour": "nine", "guests": "Ada"}),
        ("shred", {}),
    ]
    policy = ScriptedPolicy([replies(example, bad)])
    episode = await env.rollout(example, policy)
    assert episode.tool_errors == len(bad)
    assert (await env.score(example, [episode]))[0].reward == 1
    assert all("office" not in tool["function"]["parameters"]["properties"] for tool in policy.offered)
