"""Makes `MathRubric`'s failures visible. It grades in a process pool, and scores 0 whatever goes wrong there."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any

from orchestrator.envs.interface import DeadlineError

_TIMED_PARTS = 3  # two parses and a comparison, each with the rubric's timeout


class WatchedPool(Executor):
    """Takes the place of the rubric's pool. `errors` gives the list that the present scoring's errors go into."""

    def __init__(self, rubric: Any, errors: Callable[[], list[Exception]]) -> None:
        self._rubric = rubric
        self._pool: ProcessPoolExecutor = rubric.executor
        self._errors = errors

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        errors, started, timeout_s = self._errors(), time.monotonic(), self._rubric.timeout_seconds
        late = DeadlineError(f"MathRubric outlasted its timeout_seconds = {timeout_s:g}")
        grades = getattr(fn, "__name__", "") == "verify_response"
        work = partial(_verify if grades else fn, *args, **kwargs)
        try:
            running = self._pool.submit(work)
        except BrokenProcessPool:  # its process was killed: the rubric would score 0 from then on
            self._pool = ProcessPoolExecutor(max_workers=1)
            running = self._pool.submit(work)
        result: Future[Any] = Future()
        pool = self._pool

        def on_done(_: object) -> None:
            with suppress(InvalidStateError):
                if running.cancelled():
                    result.cancel()
                elif isinstance(error := running.exception(), BaseException):
                    errors.append(error if isinstance(error, Exception) else late)  # math-verify's timeout is none
                    result.set_exception(errors[-1])
                else:
                    errors.extend([late] if grades and running.result()[1] > timeout_s else [])
                    result.set_result(running.result())

        def on_given_up(_: object) -> None:
            if result.cancelled():
                errors.append(late)
                if not running.cancel() and time.monotonic() - started > _TIMED_PARTS * timeout_s:
                    _kill(pool)  # its own alarm can't stop native code, and everything else queues behind it

        result.add_done_callback(on_given_up)
        running.add_done_callback(on_done)
        return result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        _kill(self._pool)
        self._pool.shutdown(wait, cancel_futures=cancel_futures)


def _kill(pool: ProcessPoolExecutor) -> None:
    for process in list((pool._processes or {}).values()):
        process.kill()


def _verify(response: str, answer: str, most_characters: int, timeout_s: int) -> tuple[float, float]:
    """The verdict of verifiers' `verify_response` and the time it took, with its errors raised."""
    from verifiers.legacy.rubrics import math_rubric

    started = time.perf_counter()
    if not 0 < len(response) <= most_characters:
        return 0.0, 0.0
    right, given = (math_rubric.parse(f"\\boxed{{{text}}}", parsing_timeout=timeout_s) for text in (answer, response))
    return float(math_rubric.verify(right, given, timeout_seconds=timeout_s)), time.perf_counter() - started
