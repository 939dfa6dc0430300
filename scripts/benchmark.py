"""Run benchmarks: `uv run scripts/benchmark.py [--json] [NAME ...]`."""

import argparse
import importlib
import json
from pathlib import Path


def main() -> None:
    modules = sorted((Path(__file__).parent / "benchmarks").glob("*.py"))
    known = [module.stem for module in modules if "\ndef run(" in module.read_text()]
    parser = argparse.ArgumentParser(description="Measure each part beside a peer, in the same run.")
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"of {', '.join(known)}; by default, all")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each figure")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(known)}.")
    for name in arguments.names or known:
        for figure in importlib.import_module(f"scripts.benchmarks.{name}").run():
            row = figure.row()
            print(json.dumps(row) if arguments.json else "  ".join(f"{k}={v}" for k, v in row.items()), flush=True)


if __name__ == "__main__":
    main()
