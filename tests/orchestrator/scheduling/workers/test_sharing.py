import pytest

from contracts.config.env import EnvConfig
from contracts.store.processes import Processes
from inflight_common.runtime.preloading import CAN_FORK
from orchestrator.scheduling.workers.pool import WorkerPool
from orchestrator.scheduling.workers.sharing import shares_imports
from testkit.workers import make_config

RECORDING = """
import os, sys
forked = "verifiers" in vars(sys)["modules"]  # spelled so that it shows no sign of preparing
import verifiers
from datasets.fingerprint import generate_random_fingerprint
from larger_number import load_environment as load

def load_environment(record):
    with open(record, "a") as file:
        print(os.getpid(), forked, generate_random_fingerprint(), file=file)
    return load(train=8, held_out=0)
"""


@pytest.mark.quick
@pytest.mark.parametrize(
    ("own", "beside", "shares"),
    [
        ("import verifiers as vf", "", True),
        ("from verifiers.types import State\nkey = os.environ.get('KEY')", "", True),
        ("import beside", "import json, verifiers", True),
        ("from inflight_rl.env import Env", "import verifiers", False),
        ("from verifiers import v1", "", False),
        ("os.environ['HF_HOME'] = 'cache'\nimport verifiers", "", False),
        ("import beside, verifiers", "from dotenv import load_dotenv", False),
        ("sys.path.insert(0, 'patched')\nimport verifiers", "", False),
        ("import verifiers as", "", False),
    ],
)
def test_the_import_is_shared_unless_own_code_may_have_to_run_first(tmp_path, monkeypatch, own, beside, shares):
    (tmp_path / "own.py").write_text(own)
    (tmp_path / "beside.py").write_text(beside)
    monkeypatch.syspath_prepend(tmp_path)
    assert shares_imports(EnvConfig(id=str(tmp_path / "own.py"))) == shares


@pytest.mark.quick
def test_shipped_verifiers_environments_share_it_but_not_from_another_virtual_environment():
    assert all(shares_imports(EnvConfig(id=id)) for id in ("larger-number", "last-word-duel", "math-problems"))
    assert not any(shares_imports(EnvConfig(id=id)) for id in ("qa", "verifiers-v1", "no-such-environment"))
    assert not shares_imports(EnvConfig(id="larger-number", venv={"install": ["verifiers"]}))


@pytest.mark.anyio
@pytest.mark.skipif(not CAN_FORK, reason="nothing is forked here")
async def test_workers_are_forked_from_one_import_and_listed_under_their_own_pids(tmp_path):
    (source := tmp_path / "recording.py").write_text(RECORDING)
    record, registry = tmp_path / "record", Processes(tmp_path / "processes")
    config = make_config(tmp_path, [{"id": str(source), "args": {"record": str(record)}, "workers": 2}], "any")
    pool = WorkerPool(config, config.orchestrator.env, [], key="", lineage=None, logs=tmp_path, registry=registry)
    async with pool.running():
        pids, forked, names = zip(*map(str.split, record.read_text().splitlines()), strict=True)
        assert {process.pid for process in registry.alive()} == set(map(int, pids))
    assert (forked, len(set(names))) == (("True", "True"), 2)
