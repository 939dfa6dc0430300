import sys

import pytest

from inflight_rl.environments.installed import installed_environments

pytestmark = pytest.mark.quick


def test_a_package_is_listed_with_its_summary_and_none_of_its_code_runs(tmp_path, monkeypatch):
    (tmp_path / "loud.py").write_text('"""Shouts.\n\nAnd more."""\nraise SystemExit\n')
    (record := tmp_path / "noises-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: noises\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[inflight_rl.envs]\nloud = loud:load\nlost = lost_module:load\n")
    monkeypatch.syspath_prepend(tmp_path)
    listed = {row["id"]: row for row in installed_environments()}
    assert listed["loud"] == {"id": "loud", "package": "noises", "loader": "loud:load", "summary": "Shouts."}
    assert "lost_module" in listed["lost"]["summary"]
    assert "loud" not in sys.modules
