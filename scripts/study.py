"""Run studies of learning: `uv run scripts/study.py NAME ...`. A study that was stopped goes on where it was."""

import argparse
import os

from scripts.studies import recipes
from scripts.studies.drawing import draw
from testkit import ROOT
from testkit.studies import Results

RESULTS = ROOT / "docs" / "results"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", metavar="NAME", nargs="+", choices=list(recipes.RECIPES), help="%(choices)s")
    parser.add_argument("--no-runs", action="store_true", help="only show and draw the runs that have finished")
    arguments = parser.parse_args()
    os.chdir(ROOT)
    for name in arguments.names:
        results = Results(RESULTS / f"{name}.jsonl")
        if not arguments.no_runs:
            recipes.run(name, results)
        print(recipes.table(name, results))
        (RESULTS / f"{name}.svg").write_text(draw(recipes.RECIPES[name].title, recipes.curves(results)))


if __name__ == "__main__":
    main()
