"""Check the GPU path: `python3 scripts/gpu_checks.py [PART ...]`. It needs no network, no model and no vLLM.

This file needs only the standard library, since it is what installs the rest.
"""

import argparse
import os
import shutil
import signal
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from testkit import ROOT
from testkit.gpu_parts import parts, run_part

PART_LIMIT_S = 440  # with the installation, under 8 minutes
_FIND_GPUS = """
import torch
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} sees no GPU. Check nvidia-smi, and that torch is a CUDA build. "
                     "With --rehearse, the checks run on the CPU.")
print(f"torch {torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
"""


def install(wheels: list[Path], folder: Path) -> Path:
    """A Python with the wheels and this checkout, and behind them this Python's packages, which stay untouched."""
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    contents = "\n".join([sys.executable, str(ROOT), *map(str, wheels), (ROOT / "pyproject.toml").read_text()])
    if stamp.exists() and stamp.read_text() == contents:
        return python
    print(f"installing {len(wheels)} wheels and the checkout in {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    venv.create(folder, symlinks=True)
    behind = [each for each in [site.getusersitepackages(), *site.getsitepackages()] if each in sys.path]
    lines = "".join(f"import site; site.addsitedir({each!r})\n" for each in behind)
    (next(folder.glob("lib/*/site-packages")) / "zz_host.pth").write_text(lines)  # read last
    pip = [python, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile", "--ignore-installed"]
    variables = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore"}
    variables["PYTHONPATH"] = "".join(str(each) for each in wheels if each.match("pip-*"))  # it runs from its wheel
    for what in (wheels, ["--no-build-isolation", "--editable", ROOT]):
        if subprocess.call([*pip, *what], env=variables):
            sys.exit("can't install the wheels. Gather them again, from this Python's version and its `pip list`.")
    stamp.write_text(contents)
    return python


def main() -> int:
    known = list(parts("cuda"))
    parser = argparse.ArgumentParser(description="Check the GPU path, in parts of under 8 minutes each.")
    parser.add_argument("parts", metavar="PART", nargs="*", help=f"of {', '.join(known)}; by default, all")
    parser.add_argument("--rehearse", action="store_true", help="run them on the CPU, at a tiny size")
    parser.add_argument("--limit-s", type=float, default=PART_LIMIT_S, help="of each part (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(known)}.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(130))  # so that the running part is ended too

    variables = {**os.environ, "HF_HUB_OFFLINE": "1", "INFLIGHT_ALWAYS_SHARD": "1", "PYTHONUNBUFFERED": "1"}
    variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process compiles its imports again
    if arguments.rehearse:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif subprocess.call([sys.executable, "-c", _FIND_GPUS]):  # or the tests would skip, and seem to pass
        return 1
    python = Path(sys.executable)
    if not python.with_name("rl").exists():
        if not (wheels := sorted(ROOT.glob(".whl/*.whl"))):
            sys.exit("inflight-rl is not installed, and .whl/ has no wheels. See docs/gpus.md.")
        python = install(wheels, ROOT / ".venv-gpu-checks")

    commands, lines, failed = parts("cpu" if arguments.rehearse else "cuda"), [], False
    for name in arguments.parts or known:
        print(f"== {name}", flush=True)
        started = time.monotonic()
        failure = run_part([str(python), *commands[name]], variables, arguments.limit_s)
        lines.append(f"{name}, {time.monotonic() - started:.0f} s: {failure or 'passed'}")
        failed = failed or bool(failure)
    print("== rehearsed on the CPU" if arguments.rehearse else "== on the GPU", *lines, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
