import signal
from functools import partial

import pytest

from orchestrator.worker.calls import policy
from orchestrator.worker.envs import blocking, notices
from testkit.workers import Table


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Makes a `Table`. This process behaves as a worker for the length of the test."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)}
    monkeypatch.setattr(signal, "signal", signal.signal)
    monkeypatch.setattr(blocking, "_enabled", False)
    blocking.use_threads()
    policy._gateway.cache_clear()  # each test has an event loop of its own
    notices.warn_once.cache_clear()
    yield partial(Table, tmp_path)
    for number, handler in handlers.items():  # a verifiers environment sets its own
        signal.signal(number, handler)
