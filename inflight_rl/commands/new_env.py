"""`rl new-env NAME`."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from inflight_rl.commands.arguments import command_parser
from inflight_rl.scaffold.package import write_package


def main(argv: list[str]) -> None:
    about = "Write a package with a working environment, its test and a config that trains on it."
    parser = command_parser("new-env", about)
    parser.add_argument("folder", metavar="NAME", type=Path, help="its id and its new folder, as in my-task")
    folder: Path = parser.parse_args(argv).folder
    source = write_package(folder)
    installer = [sys.executable, "-m", "pip", "install"]
    if not find_spec("pip"):  # uv's virtual environments have none
        installer = ["uv", "pip", "install", "--python", sys.executable]
    place = str(folder) if folder.is_absolute() else f"./{folder}"
    print(f"Wrote {folder}. The environment is in {source}. Install it, and train:\n")
    print(f"  {shlex.join([*installer, '-e', place])}\n  {shlex.join(['rl', 'train', f'{place}/config.toml'])}")
