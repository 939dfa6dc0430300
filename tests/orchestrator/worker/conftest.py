import json

import pytest

from testkit.servers import running_server
from testkit.sleeping_server import sleeping_servers
from testkit.tiny_model import LETTERS, build_tiny_model


def look_it_up(rng):
    """Call the tool, and then say a letter."""
    messages, tools = [{"role": "user", "content": rng.choice(LETTERS)}], [{"function": {"name": "look"}}]
    call = {"name": "look", "arguments": {}}
    if rng.random() < 0.6:
        return messages, tools, f"<tool_call>{json.dumps(call)}</tool_call>"
    messages += [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "seen"}]
    return messages, tools, rng.choice(LETTERS)


@pytest.fixture(scope="session")
def tool_server(tmp_path_factory):
    """The embedded server, with a tiny model that has learned to call a tool."""
    model = build_tiny_model(tmp_path_factory.mktemp("tool-user"), lesson=look_it_up, lesson_steps=100)
    with running_server(model, tmp_path_factory.mktemp("tool-server")) as server:
        yield server


@pytest.fixture(scope="session")
def _sleeper():
    with sleeping_servers() as [server]:
        yield server


@pytest.fixture
def sleeper(_sleeper):
    _sleeper.state(sleep_s=0, calls=0)
    return _sleeper
