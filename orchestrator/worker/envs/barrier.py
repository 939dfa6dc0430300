"""For code that plays a whole group in one go, while the scheduler starts its rollouts one by one."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.worker.envs.interface import DeadlineError, Episode, Example, Policy
from orchestrator.worker.envs.notices import warn_once

_NOTICE_S = 30


@dataclass
class _Meeting:
    policies: list[Policy] = field(default_factory=list)
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    play: asyncio.Task[list[Episode]] | None = None


class GroupBarrier:
    """A group's rollouts succeed or fail together: one that was run again alone would wait for good."""

    def __init__(self, play: Callable[[Example, Sequence[Policy]], Coroutine[Any, Any, list[Episode]]]) -> None:
        self._play = play  # returns an episode for each policy, in their order
        self._waiting: dict[int, _Meeting] = {}

    async def join(self, example: Example, policy: Policy) -> Episode:
        meeting = self._waiting.setdefault(policy.group_id, _Meeting())
        meeting.policies.append(policy)
        if len(meeting.policies) == policy.group_size:
            del self._waiting[policy.group_id]
            meeting.play = asyncio.create_task(self._play(example, meeting.policies))
            meeting.complete.set()
        try:
            await _completion(meeting, policy.group_size)
            assert meeting.play is not None
            await asyncio.wait([meeting.play])
        finally:
            if meeting.play:
                meeting.play.cancel()
            else:
                meeting.policies.remove(policy)
                if not meeting.policies:
                    del self._waiting[policy.group_id]
        if meeting.play.cancelled():
            raise DeadlineError("another rollout of its group ran out of time, and a group is played as one")
        return meeting.play.result()[meeting.policies.index(policy)]


async def _completion(meeting: _Meeting, size: int) -> None:
    advice = f"it plays whole groups, and one waits for {size} free slots. Raise max_inflight_rollouts if this lasts"
    notice = asyncio.get_running_loop().call_later(_NOTICE_S, warn_once, advice)
    try:
        await meeting.complete.wait()
    finally:
        notice.cancel()
