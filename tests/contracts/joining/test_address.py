import pytest

from contracts.config import load_config
from contracts.joining.address import RunAddress
from inflight_common.errors import ConfigError
from inflight_common.framing import append_frame, take_frames

pytestmark = pytest.mark.quick

BASE = {"output_dir": "run", "model.name": "base"}


@pytest.mark.parametrize("url", ["host:7000", "http://host", "ws://host:1", "http://me:secret@host:1", "http://h:x"])
def test_an_address_needs_a_scheme_and_a_port(url):
    with pytest.raises(ConfigError, match="http://host:port"):
        RunAddress(url)


def test_joining_needs_the_key(monkeypatch):
    monkeypatch.delenv("INFLIGHT_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="INFLIGHT_API_KEY"):
        RunAddress("http://127.0.0.1:7000")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"orchestrator.listen": "7000"}, "host:port"),
        ({"orchestrator.listen": "http://host:7000"}, "host:port"),
        ({"inference.joined_only": True}, "needs a port"),
        ({"orchestrator.env": [{"id": "a", "joined_only": True}]}, "needs a port"),
        ({"orchestrator.env": [{"id": "a", "joined_only": True, "max_concurrent_scoring": 1}]}, "no host to run it"),
        ({"cluster.slurm.worker_nodes": 1}, "needs a port"),
        ({"weights.whole_interval": 5}, "patches"),
    ],
)
def test_a_key_that_would_not_act_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        load_config(BASE | keys)


def test_the_runs_own_server_listens_where_the_port_does_unless_told_otherwise():
    listening = BASE | {"orchestrator.listen": "10.0.0.1:7000"}
    assert load_config(listening).inference.server_urls == ["http://10.0.0.1:8000/v1"]
    assert "inference" not in load_config(listening).as_written()
    assert load_config(listening | {"inference.host": "::1"}).inference.host == "::1"
    assert load_config(BASE).inference.host == "127.0.0.1"


def test_frames_come_whole_and_a_long_one_is_refused_before_it_has_come():
    sent, received, frames = bytearray(), bytearray(), []
    for message in ("a", "b" * 20):
        append_frame(sent, message)
    for byte in sent:
        received.append(byte)
        frames += take_frames(received)
    assert (frames, received) == ([b"\xa1a", b"\xb4" + b"b" * 20], b"")
    with pytest.raises(ValueError, match="over the limit"):
        take_frames(sent[:10], 20)
