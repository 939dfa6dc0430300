"""The two scripts for a GPU host with no network."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from testkit import ROOT, gpu_parts, wheels
from testkit.servers import wait_until_gone

LISTED = """Package            Version      Editable project location
------------------ ------------ -------------------------
huggingface_hub    1.33.0
mine               0.1          /home/me/mine
torch              2.11.0+cu130

[notice] A new release of pip is available
"""
FROZEN = "# frozen\r\n-e /home/me/other\r\nHuggingface-Hub==1.33.0\r\nmine==0.1\r\ntorch==2.11.0+cu130\r\n"


def test_every_gpu_test_is_in_exactly_one_part(request):
    files = [word for words in gpu_parts.parts("cuda").values() for word in words if word.startswith("tests/")]
    assert len(files) == len(set(files))
    marked = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    marked.add(ROOT / "tests/inference/embedded/model/test_runner.py")  # its mark is imported
    assert marked <= {ROOT / name for name in files}


def test_with_no_gpu_the_checks_fail_rather_than_skip():
    command = [sys.executable, "-S", ROOT / "scripts" / "gpu_checks.py"]  # -S: with nothing installed
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--rehearse" in result.stderr


def test_the_check_of_memory_gets_its_figures_from_a_real_trainer():
    command = [sys.executable, *gpu_parts.parts("cpu")["fit"], "all weights"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    (figures,) = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert figures["measured_gib"] > figures["predicted_gib"] > 0  # here it is the whole process's


def test_a_part_that_hangs_fails_and_leaves_no_process(tmp_path):
    hanging = ["sh", "-c", f"sleep 600 & echo $! > {tmp_path / 'pid'}; wait"]
    assert "out of time" in gpu_parts.run_part(hanging, dict(os.environ), limit_s=1)
    pid = int((tmp_path / "pid").read_text())
    wait_until_gone([each for each in psutil.process_iter() if each.pid == pid])
    assert gpu_parts.run_part(["false"], dict(os.environ), limit_s=60)
    assert gpu_parts.run_part(["true"], dict(os.environ), limit_s=60) is None


@pytest.mark.parametrize("text", [LISTED, FROZEN])
def test_a_hosts_packages_are_read_from_pip(text):
    assert wheels.read_packages(text) == {"huggingface-hub": "1.33.0", "mine": "0.1", "torch": "2.11.0"}


def test_other_text_is_refused_with_its_line():
    with pytest.raises(ValueError, match="line 2"):
        wheels.read_packages("torch==2.11.0\nbash: pip: command not found\n")


@pytest.mark.parametrize(
    ("limit_mib", "expected"),
    [
        (55, {"rich", "plotly", "pyarrow"}),
        (45, {"rich", "pyarrow"}),
        (20, {"rich", "plotly"}),
        (5, {"rich"}),
        (0.5, None),
    ],
)
def test_only_what_the_host_lacks_is_gathered_and_it_stays_under_the_limit(monkeypatch, tmp_path, limit_mib, expected):
    sizes = {"rich": 1, "plotly": 10, "pyarrow": 40, "numpy": 16, "torch": 900}
    host = wheels.read_packages("torch==2.0\nnumpy\nrich==1.0\n")

    def resolve(requirements, *_):
        return {name: "2.0" for name in sizes if any(each.startswith(name) for each in requirements)}

    def download(packages, *_):
        for name in packages:
            with (tmp_path / name).open("wb") as file:
                file.truncate(sizes[name] * 2**20)
        return [tmp_path / name for name in packages]

    monkeypatch.setattr(wheels, "resolve", resolve)
    monkeypatch.setattr(wheels, "download", download)
    if expected is None:
        with pytest.raises(SystemExit, match="--limit-mib"):
            wheels.gather(host, "3.12", "x86_64", limit_mib, tmp_path)
    else:
        chosen, left_out = wheels.gather(host, "3.12", "x86_64", limit_mib, tmp_path)
        assert {each.name for each in chosen} == expected
        assert ("plotly" in left_out) == ("plotly" not in expected)
