"""Grade GSM8K's worked solutions as if they were replies: `uv run scripts/check_graders.py test.jsonl`."""

import argparse
import json
import re
from pathlib import Path

from inflight_grading.values import states_value

GRADERS = {"number": ".", "math": None}  # their decimal marks
ENDINGS = {"####": "\n#### {}", "box": "\nSo it is \\boxed{{{}}}.", "sentence": "\nThe answer is {}.", "none": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", type=Path, help="JSON lines whose `answer` is a solution that ends in #### and a number"
    )
    lines = parser.parse_args().path.read_text(encoding="utf-8").splitlines()
    solutions = [re.sub(r"<<.*?>>", "", json.loads(line)["answer"]).split("\n#### ") for line in lines]
    for grader, mark in GRADERS.items():
        for name, ending in ENDINGS.items():
            passed = {"right": 0, "off_by_one": 0}
            for steps, answer in solutions:
                for kind, reference in zip(passed, (answer, str(int(answer.replace(",", "")) + 1)), strict=True):
                    passed[kind] += states_value(steps + ending.format(answer), reference, decimal_mark=mark).result()
            print(json.dumps({"grader": grader, "ending": name, "solutions": len(solutions), **passed}), flush=True)


if __name__ == "__main__":
    main()
