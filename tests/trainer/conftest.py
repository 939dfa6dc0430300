import pytest


@pytest.fixture(scope="session")
def plain_model(tiny_model):
    """The tiny model as transformers loads it."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family(name)`: the folder of a tiny model of that architecture."""
    from functools import cache

    from testkit.families import build_family

    return cache(lambda name: build_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def warnings_logged():
    from loguru import logger

    lines = []
    handler = logger.add(lines.append, level="WARNING", format="{message}")
    yield lines
    logger.remove(handler)
