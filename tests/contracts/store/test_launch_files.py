import stat

from contracts.config import load_config
from contracts.store.folder import RunFolder

TEXT = """
output_dir = "run"
max_steps = 3
model.name = "m"
orchestrator.sampling.max_tokens = 8
orchestrator.eval = {}
[[orchestrator.env]]
id = "a"
args = { "odd.key" = "tab\\t \\"é\\" 😀", nested = [{ x = 1 }, { x = 2.0 }] }
"""


def test_parts_load_an_equal_config_after_the_file_is_edited(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(TEXT)
    nulls = ["max_steps", "cluster.slurm", "orchestrator.env.0.sampling.max_tokens", "orchestrator.env.0.args.y"]
    config = load_config(path, ["--seed", "4", *(f"--{key}=null" for key in nulls)])
    saved = RunFolder(tmp_path / "run").save_launch_file(config.as_json(), ".json")
    path.write_text("edited")

    loaded = load_config(saved)
    assert loaded == config
    assert loaded.as_written() == config.as_written()
    assert loaded.orchestrator.sampling_of(loaded.orchestrator.env[0]).max_tokens is None
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
