"""Run studies of learning: `uv run scripts/study.py NAME ...`. A study that was stopped goes on where it was."""

import argparse
import os

from scripts.studies import curriculum, dropping, pictures, presets, races, recipes, self_play, staleness
from scripts.studies.drawing import draw
from testkit import ROOT
from testkit.studies import Results, markdown

RESULTS = ROOT / "docs" / "results"
STUDIES = {  # each has `run` and `table`, and most have `curves`
    "game": recipes.GAME,
    "reasoning": recipes.REASONING,
    "calculator": recipes.CALCULATOR,
    "self_play": self_play,
    "staleness": staleness,
    "dropping": dropping,
    "presets": presets,
    "curriculum": curriculum,
    "pictures": pictures,
    "reward": races.REWARD,
    "tools": races.TOOLS,
    "small_race": races.RECIPE,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", metavar="NAME", nargs="+", choices=list(STUDIES), help="%(choices)s")
    parser.add_argument("--no-runs", action="store_true", help="only show and draw the runs that have finished")
    arguments = parser.parse_args()
    os.chdir(ROOT)
    for name in arguments.names:
        study, results = STUDIES[name], Results(RESULTS / f"{name}.jsonl")
        if not arguments.no_runs:
            study.run(results)
        if not results.rows:
            parser.error(f"no run of {name} has finished. Leave out --no-runs.")
        print(markdown(study.table(results)))
        if hasattr(study, "curves"):
            (RESULTS / f"{name}.svg").write_text(draw(study.curves(results)))


if __name__ == "__main__":
    main()
