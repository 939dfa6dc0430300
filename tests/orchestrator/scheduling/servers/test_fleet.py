import pytest

from contracts.store.weights import Manifest, Probe
from inflight_common.errors import RunError
from orchestrator.scheduling.servers.fleet import Fleet
from orchestrator.scheduling.servers.probes import ProbeCheck

pytestmark = pytest.mark.quick


def fleet_at(*versions, published):
    fleet = Fleet([str(index) for index in range(len(versions))], published, lambda routes: None)
    for server, version in zip(fleet.servers.values(), versions, strict=True):
        server.version = version
    fleet.announce()
    return fleet


def targets(fleet):
    return [fleet.target(server) for server in fleet.servers.values()]


def test_servers_skip_to_the_newest_version():
    assert targets(fleet_at(1, 3, published=5)) == [5, 5]


def test_only_some_servers_are_held_and_the_others_stop_at_the_next_evaluation():
    fleet = fleet_at(*[9] * 8, published=25)
    fleet.hold(10, ceiling=20)
    assert targets(fleet) == [10, 10, 20, 20, 20, 20, 20, 20]


def test_groups_open_at_the_version_of_the_servers_that_are_not_held():
    fleet = fleet_at(10, 12, 11, published=12)
    fleet.hold(10, ceiling=20)
    assert fleet.served() == 11


def test_a_survivor_takes_over_the_hold_from_a_dead_server():
    fleet = fleet_at(None, 12, 12, published=12)
    fleet.hold(10, ceiling=20)
    assert targets(fleet)[1:] == [10, 12]
    assert {10, 12} <= fleet.needed_versions()


def test_a_group_stays_on_its_server_until_that_is_overfull():
    fleet = fleet_at(1, 1, published=1)
    fleet.servers["0"].rollouts = 7
    assert fleet.choose("0", 8, 0, None).url == "0"
    assert fleet.choose(None, 8, 0, None).url == "1"
    fleet.servers["0"].rollouts = 8
    assert fleet.choose("0", 8, 0, None).url == "1"


def test_a_call_goes_only_to_a_server_within_its_versions():
    fleet = fleet_at(1, 2, published=2)
    assert fleet.choose("0", 8, 2, None).url == "1"
    assert fleet.choose("1", 8, 1, 1).url == "0"
    fleet.servers["0"].loading = 2
    fleet.announce()
    assert fleet.choose(None, 8, 1, 1) is None


def manifest(logprobs, dtype="float32"):
    return Manifest(version=1, lineage="a", dtype=dtype, probe=Probe([0, 1, 2], logprobs))


def test_rounding_passes_and_other_weights_do_not():
    assert ProbeCheck("url").check(manifest([-1.0, -2.0], "bfloat16"), [-1.1, -1.9]) == pytest.approx(0.1)
    for dtype, served in (("float32", [-1.1, -1.9]), ("bfloat16", [-3.0, -0.5]), ("float32", [float("nan"), -2.0])):
        with pytest.raises(RunError, match="does not serve version 1"):
            ProbeCheck("url").check(manifest([-1.0, -2.0], dtype), served)


def test_a_step_that_changed_nothing_is_no_dead_sync():
    check = ProbeCheck("url")
    assert [check.check(manifest([-1.0, -2.0]), [-1.0, -2.0]) for _ in range(3)] == [0, 0, 0]
