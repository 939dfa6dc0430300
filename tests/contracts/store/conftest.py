import pytest
from loguru import logger

from testkit.store.rehearsal import Rehearsal, build_micro_model, rehearsal_config


@pytest.fixture
def logged():
    lines = []
    handler = logger.add(lines.append, level="INFO", format="{message}")
    yield lines
    logger.remove(handler)


@pytest.fixture(scope="session")
def micro_model(tmp_path_factory):
    return build_micro_model(tmp_path_factory.mktemp("micro"))


@pytest.fixture(scope="session")
def calm(micro_model, tmp_path_factory):
    """Ten steps that nothing disturbed, with all their weights."""
    run = tmp_path_factory.mktemp("calm") / "run"
    return Rehearsal(rehearsal_config(run, micro_model, max_steps=10, keep={"weights": "all"})).run()
