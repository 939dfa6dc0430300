"""For code that plays a whole group in one go, while the scheduler starts its rollouts one by one."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.worker.envs.interface import DeadlineError, Episode, Example, Policy
from orchestrator.worker.envs.notices import warn_once

_NOTICE_S = 30


@dataclass
class _Arrivals:
    policies: list[Policy] = field(default_factory=list)
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    play: asyncio.Task[list[Episode]] | None = None


class GroupBarrier:
    """A group's rollouts succeed or fail together: one that was run again alone would wait for good."""

    def __init__(self, play: Callable[[Example, Sequence[Policy]], Coroutine[Any, Any, list[Episode]]]) -> None:
        self._play = play  # returns an episode for each policy, in their order
        self._waiting: dict[int, _Arrivals] = {}

    async def join(self, example: Example, policy: Policy) -> Episode:
        group = self._waiting.setdefault(policy.group_id, _Arrivals())
        group.policies.append(policy)
        if len(group.policies) == policy.group_size:
            del self._waiting[policy.group_id]
            group.play = asyncio.create_task(self._play(example, group.policies))
            group.complete.set()
        try:
            await _completion(group, policy.group_size)
            assert group.play is not None
            await asyncio.wait([group.play])
        finally:
            if group.play:
                group.play.cancel()
            else:
                group.policies.remove(policy)
                if not group.policies:
                    del self._waiting[policy.group_id]
        if group.play.cancelled():
            raise DeadlineError("another rollout of its group ran out of time, and a group is played as one")
        return group.play.result()[group.policies.index(policy)]


async def _completion(group: _Arrivals, size: int) -> None:
    advice = f"it plays whole groups, and one waits for {size} free slots. Raise max_inflight_rollouts if this lasts"
    notice = asyncio.get_running_loop().call_later(_NOTICE_S, warn_once, advice)
    try:
        await group.complete.wait()
    finally:
        notice.cancel()
