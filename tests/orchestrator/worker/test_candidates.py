from math import log

import pytest

from contracts.records import unpack_floats
from orchestrator.protocol.messages import Sampling
from orchestrator.protocol.replies import Logprobs
from orchestrator.worker.calls.candidates import read_candidates
from orchestrator.worker.calls.routing import CallError

pytestmark = pytest.mark.quick


def read(probabilities, sampled=0, top_k=None, likeliest=0, spelling="token_id:{}", own=None):
    listed = {spelling.format(id): log(each) if each else -9999.0 for id, each in enumerate(probabilities)}
    logprobs = Logprobs(token_logprobs=[log(own or probabilities[sampled])], top_logprobs=[listed])
    return read_candidates([sampled], logprobs, Sampling(None, 1, 1, top_k, [], {}), likeliest)


def test_the_kept_set_is_what_has_a_probability():
    found = read([0.25, 0, 0.75, 0], top_k=3)
    assert (found.id_lists(), found.exhaustive) == ([[2, 0]], True)
    assert unpack_floats(found.logprobs) == pytest.approx([log(0.75), log(0.25)])


def test_ties_with_the_kth_token_are_kept():
    assert read([0.4, 0.2, 0.2, 0.2, 0], top_k=2).id_lists() == [[0, 1, 2, 3]]


def test_the_sampled_token_is_kept_where_ties_overflow_the_list():
    assert read([0.05] * 10, sampled=77, own=0.05, top_k=2).id_lists() == [[*range(10), 77]]


@pytest.mark.parametrize("sampled", range(4))
def test_the_likeliest_tokens_do_not_depend_on_the_one_that_was_sampled(sampled):
    found = read([0.1, 0.4, 0.05, 0.2], sampled, likeliest=2)
    assert (found.id_lists(), found.exhaustive) == ([[1, 3]], False)


@pytest.mark.parametrize("probabilities", [[0.5**rank for rank in range(1, 11)], [0.5, 0.3, 0]])
def test_log_probabilities_from_before_the_cut_are_refused(probabilities):
    with pytest.raises(CallError, match="processed_logprobs"):
        read(probabilities, top_k=2)


def test_a_server_that_lists_no_ids_is_refused():
    with pytest.raises(CallError, match="return_tokens_as_token_ids"):
        read([0.5, 0.5], top_k=2, spelling="{}")
    with pytest.raises(CallError, match="no top_logprobs"):
        read([], own=1, top_k=2)
