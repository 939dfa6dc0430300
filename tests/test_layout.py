"""tests/ against the source: it mirrors its folders, and `pytest -m quick` reaches each of them."""

import re
import tomllib

import pytest

from testkit import ROOT

pytestmark = pytest.mark.quick

TESTS = ROOT / "tests"
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
FOLDERS = {path.parent.relative_to(ROOT) for top in PACKAGES["only-include"] for path in (ROOT / top).rglob("*.py")}


def is_about(test_file, folder):
    """It mirrors the folder, or it names the folder's package, which for an environment is its id."""
    package = re.escape(".".join(folder.parts).removeprefix("envs.")).replace("_", "[_-]")
    mirrors = TESTS / folder in (test_file.parent, test_file.with_name(test_file.stem.removeprefix("test_")))
    return mirrors or re.search(rf'(^from |^import |"){package}\b', test_file.read_text(), flags=re.MULTILINE)


def test_every_folder_of_the_source_has_quick_tests():
    quick = [path for path in TESTS.rglob("test_*.py") if "mark.quick" in path.read_text()]
    assert sorted(str(folder) for folder in FOLDERS if not any(is_about(path, folder) for path in quick)) == []


def test_every_folder_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.glob("*/**/test_*.py")}
    strays = {str(folder) for folder in folders if not (ROOT / folder).is_dir()}
    assert strays == {
        "end_to_end",
        "inference/conformance",
    }
