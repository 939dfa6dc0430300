"""Grades for `MathRubric`, which would score a part of a value or a hedge as right, and any failure as 0."""

import re
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from inflight_grading.marks import BOX, marked_text
from inflight_grading.values import states_value
from orchestrator.worker.envs.interface import DeadlineError

_TWO_WORDS = re.compile(r"(?<!\S)[a-zA-Z]{2,}+:? (?:[a-zA-Z]{2}|\$)")


class WatchedPool(Executor):
    """Takes the place of the rubric's pool. `errors` gives the list that the present scoring's errors go into."""

    def __init__(self, rubric: Any, errors: Callable[[], list[Exception]]) -> None:
        self._rubric = rubric
        self._pool: Executor = rubric.executor
        self._errors = errors
        extract: Any = getattr(rubric.parser, "extract_fn", None)
        if getattr(getattr(extract, "func", extract), "__name__", "") == "extract_boxed_answer":
            rubric.parser.extract_fn = partial(_unless_hedged, extract)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if getattr(fn, "__name__", "") != "verify_response":
            return self._pool.submit(fn, *args, **kwargs)
        errors, (response, answer, *_) = self._errors(), args
        is_prose = BOX.search(response) or _TWO_WORDS.search(re.sub(r"\{[^{}]*\}", "", response))
        reply = response if is_prose else f"\\boxed{{{response}}}"
        grading = states_value(reply, str(answer), cpu_s=self._rubric.timeout_seconds)
        result: Future[Any] = Future()

        def on_done(_: object) -> None:
            with suppress(InvalidStateError):
                if grading.cancelled():
                    result.cancel()
                elif isinstance(error := grading.exception(), Exception):
                    errors.append(error)
                    result.set_exception(error)
                else:
                    result.set_result((float(grading.result()), 0.0))  # the rubric scores a slow verdict 0

        def on_given_up(_: object) -> None:
            if result.cancelled():
                errors.append(DeadlineError("MathRubric outlasted its HARD_TIMEOUT_SECONDS"))
                grading.cancel()

        result.add_done_callback(on_given_up)
        grading.add_done_callback(on_done)
        return result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.shutdown(wait, cancel_futures=cancel_futures)


def _unless_hedged(extract: Callable[[str], str], text: str) -> str:
    """verifiers takes the last box, whatever stands beside it."""
    return "" if marked_text(text) == "" else extract(text)
