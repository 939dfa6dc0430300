"""The real orchestrator, killed and started again."""

import random
import time
from collections import Counter

from contracts.store import files
from testkit.runs import Part, trained_groups
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer

ECHO = "testkit.envs.echo"
FAST_AND_SLOW = [
    {"id": ECHO, "name": "fast", "weight": 3, "args": {"train": 90}},
    {"id": ECHO, "name": "slow", "args": {"train": 30, "delay_s": 0.15}},
]


def assert_each_example_trained_once(folder):
    steps = trained_groups(folder)
    trained = Counter((group.env, group.example_id) for groups in steps.values() for group in groups)
    assert trained == Counter([*(("fast", i) for i in range(90)), *(("slow", i) for i in range(30))])
    for step, groups in steps.items():
        assert Counter(group.env for group in groups) == {"fast": 3, "slow": 1}
        assert all(step - 1 - rollout.start_version <= 2 for group in groups for rollout in group.rollouts)
    assert [row["step"] for row in folder.metrics.merged()] == list(range(1, 31))


def one_epoch(config_for, servers):
    return config_for(servers, max_steps=999, orchestrator={"max_epochs": 1, "max_staleness": 2, "env": FAST_AND_SLOW})


def test_kills_neither_lose_nor_repeat_an_example(config_for):
    rng = random.Random(0)
    with sleeping_servers(sleep_s=0.01) as servers:
        config = one_epoch(config_for, servers)
        with sleeping_trainer(config, train_s=0.02) as folder:
            for step in (3, 9, 15, 21):
                with Part("orchestrator", config) as orchestrator:
                    orchestrator.until(lambda: folder.batches.is_sealed(step))  # noqa: B023
                    time.sleep(rng.uniform(0, 0.1))
            with Part("orchestrator", config) as orchestrator:
                orchestrator.finish()
            assert_each_example_trained_once(folder)
            with Part("orchestrator", config) as again:
                assert again.finish().count("Finished after 30 steps") == 2
    assert folder.batches.steps()[-1] == 30
    assert len(files.numbered(folder.journal, "segment_", ".bin")) == 1


def test_a_torn_journal_is_named_and_the_run_goes_on(config_for):
    with sleeping_servers() as servers:
        config = one_epoch(config_for, servers)
        with sleeping_trainer(config) as folder:
            with Part("orchestrator", config) as orchestrator:
                orchestrator.until(lambda: folder.batches.is_sealed(5))
            newest = folder.journal / f"segment_{files.numbered(folder.journal, 'segment_', '.bin')[-1]}.bin"
            with newest.open("ab") as file:
                file.write(b"\x40" + bytes(30))
            with Part("orchestrator", config) as orchestrator:
                assert f"{newest} is damaged" in orchestrator.finish()
    assert_each_example_trained_once(folder)


def test_a_failed_write_stops_the_run_and_leaves_it_resumable(config_for):
    with sleeping_servers() as servers:
        config = one_epoch(config_for, servers)
        with sleeping_trainer(config) as folder:
            folder.metrics.path.mkdir()
            folder.metrics.file("orchestrator").symlink_to(folder.path / "missing" / "volume")
            with Part("orchestrator", config) as orchestrator:
                assert "same command resumes" in orchestrator.finish(code=1)
            folder.metrics.file("orchestrator").unlink()
            with Part("orchestrator", config) as orchestrator:
                orchestrator.finish()
    assert_each_example_trained_once(folder)


def test_a_resume_with_fewer_steps_waits_for_none_beyond_them(config_for):
    with sleeping_servers() as servers:
        config = config_for(servers, max_steps=9, orchestrator={"max_staleness": 2})
        with Part("orchestrator", config) as orchestrator:
            orchestrator.until((config.with_name("run") / "batches/step_3/seal.json").exists)
        config = config_for(servers, max_steps=1, orchestrator={"max_staleness": 2})
        with sleeping_trainer(config, last_step=1), Part("orchestrator", config) as orchestrator:
            assert "Finished after 1 step." in orchestrator.finish()
