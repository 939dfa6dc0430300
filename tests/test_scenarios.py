"""Failures that users of other RL systems have met, each with the tests that show that it doesn't happen here.

pytest $(python tests/test_scenarios.py)
"""

import ast
from functools import cache

import pytest

from contracts.config import Config, load_config
from inflight_common.errors import ConfigError
from testkit import ROOT

pytestmark = pytest.mark.quick


EXACTNESS = "end_to_end/test_exactness.py"
CALLS = "orchestrator/worker/test_calls.py"
FAILURES = "orchestrator/worker/test_failures.py"
FAULTS = "orchestrator/scheduling/servers/test_faults.py"
ISOLATION = "trainer/test_isolation.py"
LAGGING = "orchestrator/scheduling/test_lagging.py"
SCHEDULER = "orchestrator/scheduling/core/test_scheduler.py"
TRAIN = "inflight_rl/commands/test_train.py"
SLOW_LOAD = f"{LAGGING}::test_the_trainer_runs_ahead_of_a_slow_load_whose_weights_are_kept_meanwhile"
RATIOS_ARE_ONE = f"{EXACTNESS}::test_the_trainers_log_probabilities_match_the_servers"
AS_SAMPLED = [
    f"{EXACTNESS}::test_the_run_holds_ids_that_no_text_encodes_to_and_turns_whose_reasoning_was_stripped",
    f"{EXACTNESS}::test_both_match_a_plain_forward_pass_of_the_published_weights",
    RATIOS_ARE_ONE,
]

SCENARIOS = {
    "all servers die right after an update": [
        f"{TRAIN}::test_losing_every_server_after_an_update_ends_the_run_and_names_the_cause",
        f"{FAULTS}::test_losing_every_server_ends_the_run_and_names_them",
    ],
    "a rare rollout hangs for good": [
        f"{FAILURES}::test_one_rollout_in_128_that_never_returns_is_timed_out_replaced_and_counted"
    ],
    "the servers fall several versions behind": [SLOW_LOAD],
    "max_staleness is 0, and nothing else is tuned for it": AS_SAMPLED[1:],
    "a request fails, or a group is evicted while it runs": [
        f"{FAULTS}::test_overload_and_single_errors_cost_no_rollout",
        f"{LAGGING}::test_the_calls_of_an_evicted_group_stop_on_the_server_and_the_run_goes_on",
        f"{CALLS}::test_a_call_stops_on_the_server_when_its_agent_hangs_up",
    ],
    "repeated kills catch slow groups in flight": [
        "inflight_rl/supervisor/test_chaos.py::test_kills_with_slow_groups_in_flight_lose_and_repeat_nothing",
    ],
    "a resume finds more groups than its step takes, or an epoch that ended with a batch": [
        "orchestrator/scheduling/core/test_journal.py::test_scored_groups_survive_a_restart_and_the_others_run_again",
        "orchestrator/scheduling/core/test_examples.py::test_the_last_epoch_drains_into_a_last_batch_and_stays_finished",
        "contracts/store/test_damage.py::test_the_surplus_of_a_stopped_run_is_trained",
        "inflight_rl/lineage/test_going_back.py::test_an_epoch_that_ended_with_a_batch_stays_ended_until_more_are_asked_for",
    ],
    "a run goes back to an earlier checkpoint": [
        "inflight_rl/lineage/test_going_back.py::test_after_a_rewind_nothing_of_the_abandoned_versions_is_trained_on",
        "contracts/store/test_fixture.py::test_after_a_rewind_a_server_that_stayed_up_serves_no_abandoned_version",
    ],
    "a kill separates the weights from the data position": [
        "contracts/store/test_damage.py::test_weights_that_are_ahead_of_the_position_in_the_data",
        "contracts/store/test_crashes.py::test_the_run_recovers",
    ],
    "weights expire while a stalled orchestrator is about to load them": [SLOW_LOAD],
    "every step is saved onto a small volume": [
        "end_to_end/test_small_volume.py::"
        "test_use_is_bounded_a_full_disk_is_named_and_the_run_resumes_once_there_is_room"
    ],
    "sampled ids don't survive a round trip through text": AS_SAMPLED,
    "the chat template drops the reasoning of earlier turns": AS_SAMPLED,
    "sampling is at a temperature other than 1": [RATIOS_ARE_ONE],
    "sampling is narrowed by top-p or top-k": [
        "test_scenarios.py::test_sampling_that_the_trainer_would_not_normalise_alike_is_refused",
        "trainer/test_candidates.py::test_a_token_is_trained_over_the_set_that_the_sampler_kept",
        "end_to_end/test_narrowed_sampling.py::test_with_top_p_the_trainer_matches_the_server_on_fresh_tokens",
    ],
    "packed samples might see each other": [
        f"{ISOLATION}::test_altering_the_first_of_two_packed_samples_leaves_the_second_as_it_was"
    ],
    "a cached prefix outlives the weights that computed it": [
        "inference/conformance/test_embedded.py::test_a_new_salt_never_reads_an_older_versions_cache",
        "inference/conformance/test_vllm.py::test_a_new_salt_never_reads_an_older_versions_cache",
        f"{FAULTS}::test_load_is_spread_and_each_version_has_its_own_cache",
    ],
    "the adapter never reaches the servers": [
        f"{ISOLATION}::test_servers_that_keep_the_frozen_base_while_lora_trains_are_caught_on_both_sides",
        f"{FAULTS}::test_a_server_that_only_claims_to_reload_stops_the_run",
    ],
    "a grader raises, or needs signals": [
        "orchestrator/worker/envs/verifiers/test_rubrics.py::test_a_reward_that_goes_wrong_is_a_failure",
        "orchestrator/worker/envs/verifiers/test_rubrics.py::test_a_grader_that_times_itself_out_with_an_alarm",
        f"{FAILURES}::test_an_environment_that_keeps_failing_stops_the_run_or_is_set_aside",
    ],
    "a judge is flaky": [
        f"{FAILURES}::test_a_judge_that_fails_one_call_in_ten_is_asked_again_and_no_score_is_invented",
        f"{FAILURES}::test_retries_have_a_budget_and_then_the_group_is_replaced",
    ],
    "grading an answer never ends": [
        "orchestrator/worker/envs/qa/test_grading.py::test_a_reply_that_would_never_be_graded_is_wrong_and_the_next_is_graded",
        f"{FAILURES}::test_an_endless_grader_is_interrupted_or_if_it_is_native_code_takes_its_worker_along",
    ],
    "a batch takes long to write": [f"{LAGGING}::test_rollouts_go_on_while_a_batch_is_being_written"],
    "a group loses a rollout": [
        f"{SCHEDULER}::test_only_the_failed_rollout_runs_again_and_bystanders_are_not_charged",
        f"{ISOLATION}::test_a_group_that_lacks_a_rollout_shifts_no_other_groups_baseline",
    ],
    "ranks get unequal work, or none": ["trainer/test_ranks.py::test_gradients_and_metrics_are_those_of_one_rank"],
    "a prompt is longer than the context": [
        f"{CALLS}::test_a_prompt_that_is_too_long_is_skipped_and_reported_and_if_all_are_the_run_stops"
    ],
    "updates land during evaluations": [
        "orchestrator/scheduling/evaluation/test_schedule.py::test_each_evaluation_comes_from_its_one_version"
    ],
    "some examples are always the slowest": [
        f"{SCHEDULER}::test_a_straggler_is_overtaken_until_its_last_legal_step_and_then_waited_for",
        "inflight_rl/plan/test_command.py::test_the_three_workloads_meet_their_targets",
    ],
    "an option is set that nothing would read": [
        "test_scenarios.py::test_every_key_of_the_config_is_read_somewhere",
        "orchestrator/scheduling/core/test_config.py::test_what_could_not_work_or_would_not_act_is_refused_with_its_fix",
        "trainer/test_losses.py::test_settings_that_would_not_act_are_refused",
        "inference/test_choice.py::test_keys_that_the_embedded_server_would_ignore_are_refused",
    ],
    "the launcher is interrupted and started again": [
        f"{TRAIN}::test_an_interrupted_run_checkpoints_leaves_nothing_and_resumes"
    ],
}


@cache
def names_in(path):
    """The functions that a module defines, or takes from others with `import *`."""
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            names |= names_in(ROOT / f"{node.module.replace('.', '/')}.py")
    return names


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_scenario_has_tests_and_they_exist(scenario):
    assert SCENARIOS[scenario]
    for path, name in (test.split("::") for test in SCENARIOS[scenario]):
        assert name in names_in(ROOT / "tests" / path), f"tests/{path} has no {name}"


@pytest.mark.parametrize("sampling", [{"top_p": 0.8}, {"top_k": 129}])
def test_sampling_that_the_trainer_would_not_normalise_alike_is_refused(sampling):
    def load(**orchestrator):
        return load_config({"output_dir": "run", "model": {"name": "m"}, "orchestrator": orchestrator})

    for orchestrator in ({"sampling": sampling}, {"env": [{"id": "qa", "sampling": sampling}]}):
        with pytest.raises(ConfigError, match="would bias the gradient"):
            load(**orchestrator)
    assert load(eval={"sampling": sampling}).orchestrator.eval.sampling.model_fields_set == sampling.keys()


def test_every_key_of_the_config_is_read_somewhere():
    """By its name, so it finds a key that was never wired up, and not one that shares its name with another."""
    folders = ("contracts", "orchestrator", "trainer", "inference", "inflight_rl")
    trees = (ast.parse(path.read_text()) for folder in folders for path in (ROOT / folder).rglob("*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    read |= {node.value for node in nodes if isinstance(node, ast.Constant)}  # for `getattr`
    sections = Config.model_json_schema()["$defs"]
    keys = {(name, key) for name, section in sections.items() for key in section.get("properties", ())}
    assert len(keys) > 100
    assert {(name, key) for name, key in keys if key not in read} == set()


if __name__ == "__main__":
    print(*dict.fromkeys(f"tests/{test}" for tests in SCENARIOS.values() for test in tests))
