import pytest
from hypothesis import given
from hypothesis import strategies as st

from contracts.records import Body, Call, label_version, link_calls, pack_floats, pack_ids, unpack_ids, weights_label
from testkit.malformed import examples

pytestmark = pytest.mark.quick

IDS = st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=8)


def call(rollout, prompt, completion):
    return Call(
        rollout=rollout,
        prompt_tail=pack_ids(prompt),
        completion_ids=pack_ids(completion),
        logprobs=pack_floats([-1.0] * len(completion)),
        temperature=1.0,
        version=0,
        end_version=0,
    )


@examples(100)
@given(st.lists(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=4), min_size=1, max_size=4))
def test_linked_prompts_come_back_whole(rollouts):
    calls = [call(index, *pair) for index, pairs in enumerate(rollouts) for pair in pairs]
    prompts = Body(calls=link_calls(calls), transcripts=[]).prompts()
    assert list(map(unpack_ids, prompts)) == [prompt for pairs in rollouts for prompt, _ in pairs]


def test_a_shared_prompt_and_earlier_turns_are_stored_once():
    calls = [call(0, [1, 2, 3], [4]), call(0, [1, 2, 3, 4, 5], [6]), call(1, [1, 2, 3], [7])]
    assert [unpack_ids(each.prompt_tail) for each in link_calls(calls)] == [[1, 2, 3], [5], []]


def test_a_label_names_a_version_of_one_lineage_only():
    assert label_version(weights_label("ab", 12), "ab") == 12
    assert label_version(weights_label("ab", 12), "cd") is None
    assert label_version("default", "ab") is None
