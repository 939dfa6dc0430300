import shutil

from safetensors import safe_open

from testkit import ROOT
from testkit.runs import rl


def test_the_flags_and_the_exit_code_cross_to_the_trainers_program(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format_1/run", tmp_path / "run")
    refused = rl("export", "run", "out", "--step", "3", cwd=tmp_path, check=False)
    assert refused.returncode == 2
    assert "4, 5" in refused.stderr
    rl("export", "run", 'my "modèle"', "--step", "4", "--dtype", "float16", cwd=tmp_path)
    with safe_open(tmp_path / 'my "modèle"' / "model.safetensors", "numpy") as weights:
        assert {weights.get_slice(name).get_dtype() for name in weights.keys()} == {"F16"}  # noqa: SIM118
