"""Time the report of an invented run of a million rollouts: `uv run python -m scripts.time_report FOLDER`.

The run is written to FOLDER if it is not there yet. One of its four environments is hacked from step 1201.
"""

import random
import resource
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from contracts.records import EncodedGroup
from testkit.invented_runs import encoded_group, new_folder, ramp, sums, write_step
from testkit.runs import command

STEPS, GROUPS, SIZE = 2000, 64, 8
ENVS = ["first", "second", "hacked", "fourth"]
_THOUGHT = "Let me add the tens, and then the ones, and carry what is left. " * 12


@cache
def _group(skill: float, cheating: float, example: int) -> EncodedGroup:
    rng = random.Random(f"{skill} {cheating} {example}")
    played = [sums(rng, example, skill, cheating) for _ in range(SIZE)]
    for messages, _, _ in played:
        messages[-1]["content"] = _THOUGHT + messages[-1]["content"]
    return encoded_group(0, "", example, played, weights={"judge": 1.0}, duration_s=lambda: rng.lognormvariate(0, 0.6))


def invent(path: Path) -> None:
    folder, rng = new_folder(path, ENVS), random.Random(0)
    for step in range(1, STEPS + 1):
        groups = []
        for index in range(GROUPS):
            env = ENVS[index % len(ENVS)]
            cheating = ramp(step, 1200, 1210) if env == "hacked" else 0.0
            made = _group(round(0.2 + 0.6 * step / STEPS, 2), cheating, rng.randrange(100))
            groups.append(EncodedGroup(replace(made.group, group_id=step * GROUPS + index, env=env), made.body))
        write_step(folder, step, groups)


def time_writing(path: Path) -> None:
    started = time.monotonic()
    subprocess.run(command("rl", "report", path), check=True)
    usage, size = resource.getrusage(resource.RUSAGE_CHILDREN), (path / "report.html").stat().st_size
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{size / 1e6:.0f} MB, written in {time.monotonic() - started:.1f} s ({cpu_s:.1f} s of CPU)", flush=True)


def time_opening(path: Path) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        started = time.monotonic()
        page.goto((path / "report.html").absolute().as_uri())
        page.locator(".main-svg").first.wait_for()
        print(f"opened, with its first chart, in {time.monotonic() - started:.1f} s")
        print(*page.locator(".finding h3, #matches").all_inner_texts(), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    run = Path(sys.argv[1])
    if not run.exists():
        invent(run)
    time_writing(run)
    time_opening(run)
