"""Stand-ins for what this machine may lack: GPUs, and vLLM of any release, failing in any way."""

import os
import sys
import venv

import pytest

from contracts.config import Config


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Call it with the number of GPUs that nvidia-smi is to report."""

    def install(count):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\n" + "".join(f"echo {index}\n" for index in range(count)))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.fixture
def other_environment(tmp_path):
    """Makes a virtual environment that claims a release of vLLM, whose command line runs `program`."""

    def make(version=None, program=""):
        folder = tmp_path / f"venv {version}"
        venv.create(folder, symlinks=True)
        packages = folder / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
        if version:
            (packages / f"vllm-{version}.dist-info").mkdir()
            (packages / f"vllm-{version}.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
            (packages / "vllm" / "entrypoints" / "cli").mkdir(parents=True)
            (packages / "vllm" / "entrypoints" / "cli" / "main.py").write_text(program)
        return str(folder)

    return make


@pytest.fixture
def model_folder(tmp_path):
    """Enough of a model to pass the checks before a start."""
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def configure(model_folder, tmp_path):
    def make(vllm=None, model=None, trainer=None, **inference):
        return Config.model_validate(
            {
                "output_dir": tmp_path / "run",
                "model": {"name": str(model_folder), **(model or {})},
                "trainer": trainer or {},
                "inference": {**inference, "vllm": vllm or {}},
            }
        )

    return make
