"""`rl init [QUESTIONS]`."""

import shlex
from pathlib import Path

from inflight_common.errors import ConfigError
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> None:
    about = "Write a commented config that trains a small model on a laptop, and its JSON Schema for editors."
    parser = command_parser("init", about)
    kinds = "a CSV, TSV, JSON, JSONL or Parquet file of questions and answers; without one, the quickstart's two tasks"
    parser.add_argument("questions", metavar="QUESTIONS", nargs="?", type=Path, help=kinds)
    parser.add_argument("--question-column", metavar="NAME", help="by default, it is told from the header")
    parser.add_argument("--answer-column", metavar="NAME", help="likewise")
    scoring = "for a data set in verl's layout: the file or module of its reward function, and perhaps :NAME"
    parser.add_argument("--compute-score", metavar="FILE", help=scoring)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, default=Path("rl.toml"), help="default: rl.toml")
    arguments = parser.parse_args(argv)
    source, out, columns = arguments.questions, arguments.output, (arguments.question_column, arguments.answer_column)
    if source and source.suffix == ".toml":
        raise ConfigError(f"QUESTIONS is a file to train on. To name the config, run: rl init -o {source}")
    if any(columns) and not source:
        raise ConfigError("a column belongs to a file. Name it, as in: rl init questions.csv")

    from inflight_rl.scaffold import questions, verl
    from inflight_rl.scaffold.config import write_config

    if source and not any(columns) and (arguments.compute_score or verl.is_verls(source)):
        data = verl.choose_settings(source, arguments.compute_score)
    elif arguments.compute_score:
        raise ConfigError("--compute-score belongs to a file in verl's layout. Name one, and no columns.")
    else:
        data = source and questions.choose_settings(source, *columns)
    if data:
        print(data.summary)
    output_dir = write_config(out, data)
    print(f"Wrote {out}. Train, then see how it went:\n")
    print(f"  rl train {shlex.quote(str(out))}\n  rl report {shlex.quote(output_dir)}")
