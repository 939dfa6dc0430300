import pytest

from inflight_common.errors import ConfigError
from inflight_rl.serving.servers import choose_servers
from testkit.messages import naming
from testkit.watched import add_step, new_run

pytestmark = pytest.mark.quick
OWN, OTHER = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"


@pytest.mark.anyio
@pytest.mark.parametrize(("given", "urls", "key"), [([], [OWN], "the-key-of-this-run"), ([OTHER], [OTHER], "")])
async def test_the_runs_key_is_only_for_the_runs_servers(tmp_path, monkeypatch, given, urls, key):
    config, folder = new_run(tmp_path, inference={"urls": [OWN]})
    monkeypatch.delenv(config.inference.api_key_env, raising=False)
    (folder.path / "key").write_text("the-key-of-this-run\n")
    async with choose_servers(config, None, given, None) as chosen:
        assert (list(chosen.urls), chosen.key) == (urls, key)


def test_a_step_without_weights_is_refused_with_those_that_are_kept(tmp_path):
    config, folder = new_run(tmp_path)
    add_step(folder, 2, {"a": 1.0})
    with pytest.raises(ConfigError, match=naming("step 3", "0, 2")):
        choose_servers(config, 3, [], None)
