"""Which failures are put down to an outage, and for how long, on a clock of the test's own."""

import socket
from itertools import pairwise

import httpx
import openai
import pytest
import websockets

from orchestrator.protocol.messages import Failed
from orchestrator.scheduling.core.events import Ticket
from orchestrator.scheduling.outages import Outage, OutageTooLongError
from orchestrator.worker.envs.remote.servers import FrameworkError
from orchestrator.worker.unreachable import is_unreachable

pytestmark = pytest.mark.quick

REQUEST = httpx.Request("POST", "http://127.0.0.1/v1")


def answered(status):
    return openai.APIStatusError("no", response=httpx.Response(status, request=REQUEST), body=None)


def wrapped(cause):
    error = RuntimeError("the judge failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        ConnectionRefusedError(),
        socket.gaierror(),
        httpx.ConnectError(""),
        httpx.ReadTimeout(""),
        openai.APIConnectionError(request=REQUEST),
        websockets.ConnectionClosedError(None, None),
        answered(429),
        answered(503),
        wrapped(answered(502)),
        ExceptionGroup("", [KeyError(), ConnectionResetError()]),
        FrameworkError("bad gateway", 502),
        FrameworkError("on the server: APIConnectionError('Connection error.')"),
    ],
    ids=repr,
)
def test_a_service_that_is_down_is_known_by_its_error(error):
    assert is_unreachable(error)


@pytest.mark.parametrize(
    "error",
    [KeyError("ConnectError"), BrokenPipeError(), FileNotFoundError(), answered(401), wrapped(answered(400))],
    ids=repr,
)
def test_a_bug_or_a_refusal_is_no_outage(error):
    assert not is_unreachable(error)


class Groups:
    """Groups that fail whenever they are tried."""

    def __init__(self, timeout_s=300):
        self.outage, self.now_s = Outage("env", timeout_s, enough_examples=8), 0
        self.tickets, self.tried_at, self.left = {}, {}, {}

    def open(self, *examples, unreachable=True, **ticket):
        for example in examples:
            group_id = len(self.tickets)
            self.tickets[group_id] = Ticket(group_id, "env", example, 2, 0, **ticket)
            self.fail(Failed(group_id=group_id, indices=[0], kind="error", summary="down", unreachable=unreachable))
        return self

    def fail(self, failure):
        ticket = self.tickets[failure.group_id]
        self.tried_at.setdefault(ticket.example, []).append(self.now_s)
        if (verdict := self.outage.classify(ticket, failure, self.now_s)) != "wait":
            self.left[ticket.example] = verdict
            self.outage.closed(ticket.group_id, False, self.now_s)

    def run_until(self, end_s):
        while self.now_s < end_s:
            self.now_s += 0.25
            for failure in self.outage.due(self.now_s):
                self.fail(failure)
        return self

    def score(self, group_id=-1):
        self.outage.closed(group_id, True, self.now_s)


def test_groups_back_off_and_all_wait_until_the_deadline():
    groups = Groups().open(*range(8)).run_until(299)
    assert groups.left == {}
    for times in groups.tried_at.values():
        gaps = [later - earlier for earlier, later in pairwise(times)]
        assert gaps[0] <= 1
        assert 15 <= min(gaps[5:]) <= max(gaps) <= 30
    with pytest.raises(OutageTooLongError, match="300 s"):
        groups.run_until(300)


def test_each_group_that_gets_through_wakes_two_more_and_renews_the_deadline():
    groups = Groups().open(*range(8)).run_until(290)
    groups.score(0)
    assert len(groups.outage.due(groups.now_s)) == 2
    assert groups.run_until(310).left == {}


def test_an_error_is_the_example_s_own_once_more_groups_are_scored_than_fail_beside_it():
    groups = Groups().open(0, 1)
    groups.score()
    assert groups.run_until(5).left == {}
    groups.score()
    assert groups.run_until(25).left == {0: None, 1: None}


def test_of_a_few_that_fail_one_makes_room_for_an_example_that_can_tell():
    groups = Groups().open(0, 1, 2)
    assert groups.run_until(29).left == {}
    assert list(groups.run_until(60).left.values()) == ["give_up"]
    assert len(groups.open(3).run_until(299).left) == 1
    with pytest.raises(OutageTooLongError):
        groups.run_until(300)


def test_a_few_bad_examples_do_not_stop_the_run_if_their_replacements_work():
    groups = Groups().open(0, 1, 2)
    for _ in range(3):
        groups.run_until(groups.now_s + 31).score()
    assert len(groups.run_until(600).left) == 3


def test_second_tries_of_bad_examples_are_no_outage_even_if_nothing_else_is_left():
    assert Groups().open(*range(20), retried=True).run_until(30).left == dict.fromkeys(range(20), "give_up")


def test_a_second_try_waits_with_the_others_through_an_outage():
    assert Groups().open(*range(8)).open(8, retried=True).run_until(299).left == {}


def test_an_evaluation_gives_up_no_example_before_the_deadline():
    groups = Groups().open(0, evaluation=0)
    assert groups.run_until(299).left == {}
    assert groups.run_until(300).left == {0: "give_up"}


def test_any_error_waits_for_a_minute_once_an_outage_is_suspected():
    groups = Groups().open(0, unreachable=False)
    groups.outage.suspected = True
    assert groups.open(1, unreachable=False).run_until(59).left == {0: None}
    with pytest.raises(OutageTooLongError, match="60 s"):
        groups.run_until(60)


def test_a_timeout_of_zero_waits_for_nothing():
    assert Groups(timeout_s=0).open(0, 1).left == {0: None, 1: None}
