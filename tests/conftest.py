import os
import sys
from pathlib import Path

import pytest
from loguru import logger

from testkit.tiny_model import build_tiny_model, half_sure_echo

# Tiny models gain nothing from threads, and idle ones spin against the processes under test.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests start hundreds of processes. Without cached bytecode, each would compile torch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

TOGETHER = {
    "one-vllm-at-a-time": ("tests/inference/conformance", "tests/inference/vllm"),
    "installs-reasoning-gym": ("tests/envs", "tests/inflight_rl/test_gpu_configs.py"),
    "one-server": ("tests/orchestrator/worker/test_",),
}


@pytest.fixture(autouse=True)
def _forget_temporary_folders(tmp_path_factory):
    """Looking for a user's module adds its folder to the path, where a later test would find this one's `mine.py`."""
    before, temporary = set(sys.path), tmp_path_factory.getbasetemp()
    yield
    sys.path[:] = [entry for entry in sys.path if entry in before or not Path(entry).is_relative_to(temporary)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model with random weights."""
    return build_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def echo_model(tmp_path_factory):
    """The folder of a tiny model that answers a letter with a letter, often the wrong one."""
    return build_tiny_model(tmp_path_factory.mktemp("echo"), lesson=half_sure_echo, lesson_steps=100)


@pytest.fixture(scope="session")
def micro_model(tmp_path_factory):
    from testkit.store.rehearsal import build_micro_model

    return build_micro_model(tmp_path_factory.mktemp("micro"))


@pytest.fixture(scope="session")
def calm(micro_model, tmp_path_factory):
    """Ten rehearsed steps that nothing disturbed, with all their weights."""
    from testkit.store.rehearsal import Rehearsal, rehearsal_config

    run = tmp_path_factory.mktemp("calm") / "run"
    return Rehearsal(rehearsal_config(run, micro_model, max_steps=10, keep={"weights": "all"})).run()


@pytest.fixture
def logged():
    lines = []
    handler = logger.add(lines.append, level="INFO", format="{message}")
    yield lines
    logger.remove(handler)


def pytest_ignore_collect(collection_path, config):
    """`-m quick` doesn't import the files that it would take nothing from."""
    is_test_file = collection_path.match("test_*.py")
    if config.option.markexpr == "quick" and is_test_file and "mark.quick" not in collection_path.read_text():
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file's tests share a process, and with it their fixtures. So do those that must not run side by side."""
    for item in items:
        path = item.path.relative_to(config.rootpath).as_posix()
        group = next((name for name, prefixes in TOGETHER.items() if path.startswith(prefixes)), path)
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the GPU tests that take a `device` on the CPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.config.getoption("rehearse") and "device" in parameters:
            parameters["device"] = "cpu"
        elif not torch.cuda.is_available():
            pytest.skip("no CUDA device")
