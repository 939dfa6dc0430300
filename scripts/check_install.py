"""Install the project as users do, and run the quickstart from an empty folder that holds a `trainer.py` of its own.

    uv run scripts/check_install.py pip wheel 3.11 [--key value ...]

The git URL is that of this clone, at its last commit. Further arguments go to `rl train`.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from testkit.installing import install


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tool", choices=["pip", "uv"])
    parser.add_argument("source", choices=["wheel", "git"])
    parser.add_argument("python", help="a version or a path")
    arguments, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        commands = install(Path(scratch), arguments.tool, arguments.source, arguments.python)
        folder = Path(scratch) / "empty"
        folder.mkdir()
        for name in ("trainer", "inference", "orchestrator"):
            (folder / f"{name}.py").write_text(f"raise SystemExit('the folder\\'s own {name}.py was imported')")
        variables = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")}
        for words in (["init"], ["train", "rl.toml", *overrides], ["report", "runs/quickstart"]):
            subprocess.run([commands / "rl", *words], cwd=folder, env=variables, check=True)
        print(f"{arguments.tool}, {arguments.source}, {arguments.python}: ran in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
