"""The `args` of `qa`."""

import difflib
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.qa.grading.choice import Choice
from orchestrator.worker.envs.qa.grading.grader import Grader
from orchestrator.worker.envs.qa.grading.judge import Judge
from orchestrator.worker.envs.qa.grading.numbers import Math, Number
from orchestrator.worker.envs.qa.grading.text import Exact, Regex

GRADERS: dict[str, type[Grader]] = {
    "exact": Exact,
    "number": Number,
    "math": Math,
    "regex": Regex,
    "choice": Choice,
    "judge": Judge,
}


class Settings(Struct, kw_only=True):
    path: str | None = None
    encoding: str | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    question_column: str = "question"
    answer_column: str = "answer"
    image_column: str | None = None
    system_prompt: str | None = None
    worked_examples: Annotated[int, Meta(ge=0)] = 0
    grader: str = "exact"
    held_out_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    held_out_path: str | None = None
    held_out_split: str | None = None
    seed: int = 0


def parse(args: Mapping[str, Any]) -> tuple[Settings, Grader]:
    try:
        settings = msgspec.convert(args, Settings)
        if settings.grader not in GRADERS:
            raise ConfigError(f"args: there is no grader {settings.grader!r}. {_choices(settings.grader, GRADERS)}")
        _refuse_unused_keys(args, settings)
        return settings, msgspec.convert(args, GRADERS[settings.grader])
    except msgspec.ValidationError as error:
        raise ConfigError(f"args: {str(error).replace('$.', '')}. Correct that key.") from None


def _choices(typed: str, names: Collection[str]) -> str:
    close = difflib.get_close_matches(typed[:100], names, n=1)
    return f"{f'Did you mean {close[0]}? ' if close else ''}Choose from {', '.join(names)}."


def _refuse_unused_keys(args: Mapping[str, Any], settings: Settings) -> None:
    known = [*Settings.__struct_fields__, *GRADERS[settings.grader].__struct_fields__]
    if unknown := [key for key in args if key not in known]:
        raise ConfigError(
            f'args: qa has no key {unknown[0]!r} with grader = "{settings.grader}". {_choices(unknown[0], known)}'
        )
    if bool(settings.path) == bool(settings.dataset):
        raise ConfigError('args: qa needs either a file, as in path = "questions.csv", or a Hugging Face dataset.')
    if not settings.dataset and (unused := [key for key in ("subset", "split", "held_out_split") if key in args]):
        raise ConfigError(f"args: {unused[0]} belongs to a dataset, not to a path. Remove it.")
    if "encoding" in args and not (settings.path or settings.held_out_path):
        raise ConfigError("args: encoding belongs to a path, not to a dataset. Remove it.")
    chosen = [key for key in ("held_out_path", "held_out_split", "held_out_share", "seed") if key in args]
    if len(chosen) > 1 and chosen != ["held_out_share", "seed"]:
        raise ConfigError(f"args: {chosen[0]} and {chosen[1]} both choose the held-out questions. Remove one.")
