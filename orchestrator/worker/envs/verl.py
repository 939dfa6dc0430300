"""A data set in verl's Parquet layout, with its `compute_score` function."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from contracts.records import Message
from inflight_common.errors import ConfigError
from inflight_common.images import image
from inflight_common.user_code import named_function
from orchestrator.protocol.env_ids import locate
from orchestrator.worker.envs.blocking import Awaited
from orchestrator.worker.envs.interface import Environment, Episode, Example, Examples, Policy, Score
from orchestrator.worker.envs.qa.grading.numbers import Math
from orchestrator.worker.envs.qa.question import Question
from orchestrator.worker.envs.qa.reading.rows import Row
from orchestrator.worker.envs.remote.arguments import require
from orchestrator.worker.envs.rewards import reward_number

COLUMNS = ("prompt", "reward_model")
_GIVEN = ("data_source", "solution_str", "ground_truth", "extra_info")
_LONGEST_ANSWER = 500  # characters; a longer ground truth is tests or a rubric
_IMAGE = "<image>"


class VerlEnvironment(Environment):
    reward_weights = {"score": 1.0}

    def __init__(
        self,
        path: str,
        held_out_path: str | None = None,
        compute_score: str | None = None,
        reward_kwargs: dict[str, Any] | None = None,
    ) -> None:
        require("datasets", 'Add "datasets" to venv.install.')
        if reward_kwargs and not compute_score:
            raise ConfigError("args.reward_kwargs has no effect without compute_score. Remove it.")
        self._keywords = reward_kwargs or {}
        self._function = Awaited(_load_function(compute_score, self._keywords)) if compute_score else None
        self._train = _Rows(path, needs_answers=not compute_score)
        self._held_out: Examples = _Rows(held_out_path, needs_answers=not compute_score) if held_out_path else []
        self._grader = Math()

    def examples(self, held_out: bool) -> Examples:
        return self._held_out if held_out else self._train

    async def rollout(self, example: Example, policy: Policy) -> Episode:
        return Episode(state=await policy.chat(example["prompt"]), messages=policy.transcript)

    async def score(self, example: Example, episodes: Sequence[Episode]) -> list[Score]:
        return [await self._score(example, episode) for episode in episodes]

    async def _score(self, example: Example, episode: Episode) -> Score:
        answer, reply = example["answer"], episode.state
        if self._function:
            given = example["data_source"], reply.text, answer, dict(example["extra_info"])
            result = await self._function(**dict(zip(_GIVEN, given, strict=True)), **self._keywords)
        else:
            self._grader.prepare([question := Question(Row("ground_truth", ()), [], [str(answer)])])
            result = await self._grader.grade(reply.content.strip(), question, episode.notes)
        components = dict(result) if isinstance(result, Mapping) else {"score": result}
        if "score" not in components:
            raise ValueError(f"compute_score returned the keys {list(components)}, and no score")
        return Score(reward_number(components["score"], "compute_score"), components)

    async def close(self) -> None:
        await self._grader.close()


class _Rows:
    """They stay in Arrow's form until one is drawn."""

    def __init__(self, path: str, needs_answers: bool) -> None:
        import pyarrow
        import pyarrow.parquet
        from datasets import Dataset

        try:
            table = pyarrow.parquet.read_table(Path(path).expanduser()).replace_schema_metadata()
        except (pyarrow.ArrowException, OSError) as error:
            cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
            raise ConfigError(f"can't read {Path(path).absolute()} as Parquet: {cause}. Check the path.") from None
        _check(table.flatten(), path, needs_answers)
        self.source = Dataset(table, fingerprint="verl")  # or it would hash the whole table

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, position: int) -> Example:
        row = self.source[position]
        return {
            "prompt": _with_images(row["prompt"], row.get("images") or []),
            "answer": row["reward_model"]["ground_truth"],
            "data_source": row.get("data_source"),
            "extra_info": row.get("extra_info") or {},
        }


def _check(table: Any, path: str, needs_answers: bool) -> None:
    """Each field of a struct is a column of `table`."""
    from pyarrow import compute, string, types

    def refuse_first(faulty: Any, problem: str) -> None:
        if (index := compute.index(faulty, True).as_py()) >= 0:
            raise ConfigError(f"{path}, row {index + 1}: {problem}.")

    names = table.column_names
    if missing := [name for name in ("prompt", "reward_model.ground_truth") if name not in names]:
        raise ConfigError(
            f"{path} has no {missing[0]}, only {names!r:.200}. For other layouts, use the environment qa."
        )
    if not table.num_rows:
        raise ConfigError(f"{path} has no rows. Name a file that has some.")
    prompts, answers = table["prompt"], table["reward_model.ground_truth"]
    if not types.is_struct(getattr(prompts.type, "value_type", prompts.type)) or types.is_struct(prompts.type):
        raise ConfigError(f"{path}: each prompt must be a list of messages, with a role and a content.")
    refuse_first(
        compute.equal(compute.list_value_length(prompts).fill_null(0), 0), "the prompt is empty. Remove the row"
    )
    if "extra_info.need_tools_kwargs" in names:
        with_tools = table["extra_info.need_tools_kwargs"].cast("bool")
        refuse_first(with_tools, "it needs verl's tools, which are not run. Write a tool loop, as in docs/agents.md")
    if "videos" in names:
        refuse_first(compute.greater(compute.list_value_length(table["videos"]), 0), "videos can't be trained on")
    if needs_answers:
        problem = "the ground truth is no short answer. Name the data set's compute_score function"
        if types.is_nested(answers.type):
            raise ConfigError(f"{path}: {problem}.")
        lengths = compute.utf8_length(answers.cast(string())).fill_null(0)
        refuse_first(compute.or_(compute.equal(lengths, 0), compute.greater(lengths, _LONGEST_ANSWER)), problem)


def _with_images(messages: list[Message], images: list[Any]) -> list[Message]:
    """Each <image> in a text stands for the next one."""
    if not images:
        return messages
    if (places := sum(each["content"].count(_IMAGE) for each in messages)) != len(images):
        raise ValueError(f"its prompt has {places} {_IMAGE} for {len(images)} images")
    left = iter(images)

    def parts(text: str) -> list[dict[str, Any]]:
        first, *rest = ([{"type": "text", "text": piece}] if piece else [] for piece in text.split(_IMAGE))
        return first + [part for after in rest for part in (image(next(left)), *after)]

    return [{**each, "content": parts(each["content"])} if _IMAGE in each["content"] else each for each in messages]


def _load_function(name: str, keywords: Mapping[str, Any]) -> Any:
    """`name` is a file or a module, and then ":FUNCTION" unless that is compute_score."""
    place, _, attribute = name.partition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise ConfigError(f"there is no file {Path(place).absolute()}. Correct compute_score.")
    module = locate(place).module if place.endswith(".py") else place
    function = named_function("args.compute_score", f"{module}:{attribute or 'compute_score'}")
    try:
        inspect.signature(function).bind(**dict.fromkeys(_GIVEN), **keywords)
    except TypeError as error:
        raise ConfigError(
            f"args.compute_score must take {', '.join(_GIVEN)} and the keys of reward_kwargs, by name ({error})."
        ) from None
    return function
