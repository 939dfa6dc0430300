"""`rl report RUN [RUN ...]`."""

from pathlib import Path

from inflight_common.text import printable
from inflight_rl.commands.arguments import command_parser, step_range


def main(argv: list[str]) -> None:
    parser = command_parser("report", "Write one HTML page of curves and transcripts, which needs no network.")
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run's output_dir; several are compared")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="by default RUN/report.html, or comparison.html for several"
    )
    parser.add_argument(
        "--step", metavar="N", type=step_range, help="show the groups of this step only, or of a range such as 10:20"
    )
    arguments = parser.parse_args(argv)

    from inflight_rl.report.page import write_report

    print(printable(f"The report is in {write_report(arguments.runs, arguments.output, steps=arguments.step)}"))
