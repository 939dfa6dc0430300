"""`rl rollouts RUN [--step N] [--tokens] [--output FILE]`."""

from pathlib import Path

from loguru import logger

from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, DamagedFileError, ExitCode
from inflight_rl.commands.reading import print_json, run_parser, step_range
from inflight_rl.data.rows import rollout_rows


def main(argv: list[str]) -> int:
    parser = run_parser("rollouts", "Print a JSON line for each rollout in a batch, or write them to a file.")
    parser.add_argument("--step", metavar="N", type=step_range, help="only this step, or a range such as 10:20")
    parser.add_argument("--tokens", action="store_true", help="add each call's token ids and log-probabilities")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="a .parquet or .jsonl file to write")
    arguments = parser.parse_args(argv)
    folder = RunFolder.open(arguments.run)
    steps = _chosen(folder, arguments.step)
    try:
        if arguments.output:
            from inflight_rl.data.tables import write_rollouts

            count = write_rollouts(folder, arguments.output, steps, tokens=arguments.tokens)
            logger.info("{:,} rollouts are in {}", count, arguments.output)
        else:
            for row in rollout_rows(folder, steps, tokens=arguments.tokens):
                print_json(row)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}. The other steps can be read with --step FIRST:LAST.") from None
    return ExitCode.FINISHED


def _chosen(folder: RunFolder, wanted: range | None) -> list[int]:
    held = folder.batches.steps()
    steps = [step for step in held if wanted is None or step in wanted]
    if wanted and not steps:
        which = f"step {wanted[0]}" if wanted[0] == wanted[-1] else "those steps"
        choice = f"Choose from {held[0]} to {held[-1]}" if held else "It has none yet"
        raise ConfigError(f"{folder.path} has no batch for {which}. {choice}.")
    return steps
