"""Gather in `.whl/` the wheels that a GPU host with no network lacks: `uv run scripts/gather_wheels.py HOST.txt`."""

import argparse
import shutil
import tempfile
from pathlib import Path

from testkit import ROOT
from testkit.wheels import gather, read_packages, size_mib


def main() -> None:
    parser = argparse.ArgumentParser(description="Gather in .whl/ the wheels that a host with no network lacks.")
    parser.add_argument("host", type=Path, help="a file with the output of `pip list` or `pip freeze` on that host")
    parser.add_argument("--python", default="3.12", help="the host's version of Python (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="(default: %(default)s)")
    parser.add_argument("--limit-mib", type=float, default=55, help="of all wheels together (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        host = read_packages(arguments.host.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.host}: {error}")
    if not host.get("torch"):
        parser.error(f"{arguments.host} gives no version of torch. The host needs a CUDA build of its own.")
    with tempfile.TemporaryDirectory() as scratch:
        wheels, left_out = gather(host, arguments.python, arguments.machine, arguments.limit_mib, Path(scratch))
        (folder := ROOT / ".whl").mkdir(exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in wheels:
            shutil.copy(wheel, folder)
        print(f"{len(wheels)} wheels, of {size_mib(wheels):.1f} MiB, are in {folder}.")
    if left_out:
        print(f"To stay under {arguments.limit_mib:g} MiB, {', '.join(left_out)} are left out. The checks need none.")
    print("Copy the checkout with that folder to the host, and run `python3 scripts/gpu_checks.py` there.")


if __name__ == "__main__":
    main()
