"""The real orchestrator, against servers that fail on cue."""

from collections import Counter

from contracts.records import label_version
from contracts.store.weights import Probe
from testkit.messages import names
from testkit.runs import Part, trained_groups
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer


def test_overload_and_single_errors_cost_no_rollout(config_for):
    with sleeping_servers(statuses=[429, 503, 500, 429, 503, 429]) as servers:
        config = config_for(servers)
        with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
            output = orchestrator.finish()
        state = servers[0].state()
    assert state["statuses"] == []
    assert state["calls"] == 3 * 16
    assert [row["failures"] for row in folder.metrics.merged()] == [0, 0, 0]
    assert names(output, "reload routes", "no key")


def test_losing_every_server_ends_the_run_and_names_them(config_for):
    with sleeping_servers(2, sleep_s=0.05) as servers:
        config = config_for(servers, max_steps=10_000, inference={"outage_timeout_s": 3})
        with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
            orchestrator.until(lambda: folder.weights.newest() >= 2)
            for server in servers:
                server.kill()
            last_line = orchestrator.finish(code=1).splitlines()[-1]
    assert names(last_line, "waiting", "inference server")
    assert all(f"{server.url}: it can't be reached" in last_line for server in servers)


def test_a_server_that_lost_its_weights_serves_nothing_until_it_has_them_again(config_for):
    with sleeping_servers(sleep_s=0.02) as servers:
        config = config_for(servers, max_steps=12)
        with sleeping_trainer(config, train_s=0.02) as folder, Part("orchestrator", config) as orchestrator:
            orchestrator.until(lambda: folder.weights.newest() >= 3)
            servers[0].kill()
            servers[0].start()
            assert "is back, serving version" in orchestrator.finish()
    for step in range(1, 13):
        for encoded in folder.batches.read_step(step):
            body = encoded.decode_body()
            for call in body.calls:
                answered_by = label_version(body.messages(call.rollout)[-1]["content"], folder.lineage)
                assert step - 2 <= call.version <= answered_by == call.end_version


def test_load_is_spread_and_each_version_has_its_own_cache(config_for):
    with sleeping_servers(3, sleep_s=0.1) as servers:
        config = config_for(servers, max_steps=6, orchestrator={"batch_size": 24, "max_staleness": 0})
        with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
            orchestrator.finish()
        states = [server.state() for server in servers]
    assert sum(state["calls"] for state in states) == 6 * 24
    for state in states:
        assert state["calls"] >= 30  # the first step may start before all have joined
        assert state["calls"] % 4 == 0  # whole groups
        assert len(state["salts"]) >= 5
        assert all(salt == label for salt, label in state["salts"].items())
    assert Counter(len(groups) for groups in trained_groups(folder).values()) == {6: 6}


def test_a_server_that_only_claims_to_reload_stops_the_run(config_for):
    def drifting(step):
        return Probe(ids=[1, 2, 3], logprobs=[-1 - 0.0004 * step] * 2)

    with sleeping_servers() as servers:
        config = config_for(servers, max_steps=50, orchestrator={"max_staleness": 0})
        with sleeping_trainer(config, probe=drifting), Part("orchestrator", config) as orchestrator:
            assert names(orchestrator.finish(code=1), "weight sync", "dead")


def test_a_trainer_that_never_comes_is_named(config_for):
    with sleeping_servers() as servers, Part("orchestrator", config_for(servers, stall_timeout_s=8)) as orchestrator:
        assert names(orchestrator.finish(code=1), "waiting", "trainer", "publish", "step 1")
