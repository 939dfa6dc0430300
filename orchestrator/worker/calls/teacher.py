"""Asks a teacher's server what it makes of the tokens that the student sampled."""

from collections.abc import Sequence

import anyio
import msgspec

from contracts.records import Call, pack_floats, unpack_ids
from inflight_common.http import Connections, TransportError
from orchestrator.protocol.messages import Teacher
from orchestrator.protocol.replies import Completion, error_message
from orchestrator.worker.calls.routing import CallError

_ATTEMPTS = 6
_FIRST_BACKOFF_S = 0.25


class TeacherClient:
    def __init__(self, teacher: Teacher, timeout_s: float, loopback: str | None = None) -> None:
        self._url = teacher.url
        self._connections = Connections(teacher.key, loopback)
        self._timeout_s = timeout_s

    async def grade(self, calls: Sequence[Call]) -> None:
        """Fill in `teacher_logprobs`. The calls hold whole prompts."""
        for call in calls:
            if call.images:
                raise CallError("a teacher is sent only tokens, so it would not see the images. Remove the teacher.")
            ids = unpack_ids(call.prompt_tail + call.completion_ids)
            request = msgspec.json.encode({"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0})
            choice = msgspec.json.decode(await self._post(request), type=Completion).choices[0]
            sampled = len(unpack_ids(call.completion_ids))
            call.teacher_logprobs = pack_floats(choice.logprobs_of_prompt(ids)[-sampled:])

    async def _post(self, request: bytes) -> bytes:
        trouble = ""
        with anyio.move_on_after(self._timeout_s):
            for attempt in range(_ATTEMPTS):
                await anyio.sleep(attempt and _FIRST_BACKOFF_S * 2**attempt)
                try:
                    status, content = await self._connections.post(f"{self._url}/completions", request)
                except TransportError as error:
                    trouble = str(error)
                    continue
                if status == 200:
                    return content
                trouble = f"HTTP {status}: {error_message(content)}"
                if status < 500 and status != 429:
                    break
        raise CallError(f"the teacher at {self._url} failed: {trouble or 'no answer within scoring_timeout_s'}")
