import os

import pytest

from tests.support.tiny_model import build_tiny_model, half_sure_echo

# Tiny models gain nothing from threads, and idle ones spin against the processes under test.
os.environ.setdefault("OMP_NUM_THREADS", "1")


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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
