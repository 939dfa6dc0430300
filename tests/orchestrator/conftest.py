import pytest

from testkit.runs import merged, write_config


@pytest.fixture
def config_for(tmp_path):
    """Writes a config for sleeping servers, which need no model."""
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")

    def write(servers, inference=None, **changes):
        inference = merged({"urls": [server.url for server in servers]}, inference or {})
        return write_config(tmp_path, model, inference=inference, **changes)

    return write
