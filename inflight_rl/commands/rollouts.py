"""`rl rollouts RUN [--step N] [--tokens] [--output FILE] [--demonstrations FILE [--min-reward R]]`."""

from pathlib import Path

from loguru import logger

from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, DamagedFileError
from inflight_rl.commands.arguments import add_demonstration_flags, run_parser, step_range
from inflight_rl.data.output import print_json
from inflight_rl.data.rows import choose_steps, rollout_rows


def main(argv: list[str]) -> None:
    parser = run_parser("rollouts", "Print a JSON line for each rollout in a batch, or write them to a file.")
    parser.add_argument("--step", metavar="N", type=step_range, help="only this step, or a range such as 10:20")
    parser.add_argument("--tokens", action="store_true", help="add each call's token ids and log-probabilities")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="a .parquet or .jsonl file to write")
    add_demonstration_flags(parser, "write the rollouts that reach a reward as demonstrations")
    arguments = parser.parse_args(argv)
    if arguments.demonstrations and (arguments.output or arguments.tokens):
        raise ConfigError("--demonstrations writes its own file, of messages. Remove --output and --tokens.")
    if arguments.min_reward is not None and not arguments.demonstrations:
        raise ConfigError("--min-reward chooses demonstrations. Add --demonstrations FILE.")
    folder = RunFolder.open(arguments.run)
    steps = choose_steps(folder, arguments.step)
    try:
        if arguments.demonstrations:
            from inflight_rl.data.demonstrations import write_from_run

            write_from_run(folder, steps, arguments.demonstrations, arguments.min_reward)
        elif arguments.output:
            from inflight_rl.data.tables import write_rollouts

            count = write_rollouts(folder, arguments.output, steps, tokens=arguments.tokens)
            logger.info("{:,} rollouts are in {}", count, arguments.output)
        else:
            for row in rollout_rows(folder, steps, tokens=arguments.tokens):
                print_json(row)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}. The other steps can be read with --step FIRST:LAST.") from None
