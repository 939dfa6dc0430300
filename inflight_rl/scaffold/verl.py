"""The settings for a data set in verl's layout."""

from contextlib import suppress
from pathlib import Path

from inflight_common.errors import ConfigError
from inflight_rl.scaffold.questions import DataSettings, most_tokens
from orchestrator.worker.envs.verl import COLUMNS, VerlEnvironment

_HELD_OUT_NAMES = ("test", "val", "validation")
_MAX_TOKENS = 256  # its prompts ask for reasoning
_SAMPLED_ROWS = 1000
_NOTES = {
    "path": "Relative to the folder that rl runs in. `rl examples CONFIG` prints the rows as they are read.",
    "held_out_path": "What evaluations use.",
    "compute_score": 'A file or a module, and then ":NAME" if the function is not named compute_score.',
}


def is_verls(path: Path) -> bool:
    if path.suffix != ".parquet":
        return False
    import pyarrow.parquet

    with suppress(pyarrow.ArrowException, OSError):
        return set(COLUMNS) <= set(pyarrow.parquet.read_schema(path.expanduser()).names)
    return False


def choose_settings(path: Path, compute_score: str | None) -> DataSettings:
    beside = (path.with_stem(path.stem.replace("train", name)) for name in _HELD_OUT_NAMES)
    held_out = next((str(each) for each in beside if each != path and is_verls(each)), None)
    try:
        rows = VerlEnvironment(str(path), held_out, compute_score).examples(held_out=False)
        sampled = [rows[position]["prompt"] for position in range(0, len(rows), -(-len(rows) // _SAMPLED_ROWS))]
    except ValueError as error:
        raise ConfigError(f"{path} has a row that can't be read: {error}. Mend or remove it.") from None
    texts = ([each["content"] for each in prompt if isinstance(each["content"], str)] for prompt in sampled)
    longest = max(most_tokens(" ".join(each)) for each in texts)
    args = {"path": str(path), "held_out_path": held_out, "compute_score": compute_score}
    graded = compute_score or "the grader math. To use the data set's own function, give --compute-score FILE"
    return DataSettings(
        {name: value for name, value in args.items() if value},
        _MAX_TOKENS,
        min(8192, 1 << (longest + 2 * _MAX_TOKENS).bit_length()),
        f"{path} has {len(rows)} rows in verl's layout. Held out: {held_out or 'none'}. Reward: {graded}.",
        "verl",
        _NOTES,
    )
