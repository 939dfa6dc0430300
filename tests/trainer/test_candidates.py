"""Training on what a sampler chose among: top-k and top-p, and score centering."""

import random

import msgspec
import pytest
import torch
from loguru import logger

from contracts.records import Candidates, EncodedGroup, pack_floats, pack_ids, unpack_ids
from inflight_common.errors import RunError
from tests.trainer.support import TEXT, learner_gradients, make_config, make_group, random_groups, relative_error
from trainer.learner import Learner
from trainer.world import World

CENTERING = {"algorithm": {"loss": "score_centering"}}


def logits_of(model, call, prompt):
    prompt = unpack_ids(prompt)
    return model(torch.tensor([prompt + unpack_ids(call.completion_ids)])).logits[0, len(prompt) - 1 : -1]


def over(logits, kept):
    outside = torch.ones_like(logits, dtype=torch.bool)
    outside[kept] = False
    return logits.masked_fill(outside, -torch.inf).log_softmax(-1)


def with_candidates(encoded, sampler, exhaustive):
    """`sampler(call, prompt)` gives, for each sampled token, its whole distribution and the ids to list."""
    body = encoded.decode_body()
    for call, prompt in zip(body.calls, body.prompts(), strict=True):
        with torch.no_grad():
            places = list(sampler(call, prompt))
        sampled = zip(places, unpack_ids(call.completion_ids), strict=True)
        call.logprobs = pack_floats(table[token] for (table, _), token in sampled)
        call.candidates = Candidates(
            counts=bytes(len(ids) for _, ids in places),
            ids=pack_ids(token for _, ids in places for token in ids),
            logprobs=pack_floats(table[token] for table, ids in places for token in ids),
            exhaustive=exhaustive,
        )
    return EncodedGroup(encoded.group, msgspec.msgpack.encode(body))


def narrowed(model, encoded, rng):
    def sampler(call, prompt):
        for logits, token in zip(logits_of(model, call, prompt), unpack_ids(call.completion_ids), strict=True):
            kept = sorted({token, *rng.sample(range(40), rng.choice([0, 1, 5, 30]))})
            yield over(logits / call.temperature, kept), kept

    return with_candidates(encoded, sampler, exhaustive=True)


def gradient_of(model, terms):
    model.zero_grad()
    torch.stack(terms).mean().backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("rows_at_once", [3, 10_000])
def test_a_token_is_trained_over_the_set_that_the_sampler_kept(tiny_model, plain_model, rows_at_once):
    rng, groups = random.Random(0), random_groups(plain_model, 0, count=4, noise=0)
    groups[:3] = [narrowed(plain_model, group, rng) for group in groups[:3]]  # the last shares their micro-batch
    terms = []
    for encoded in groups:
        body = encoded.decode_body()
        for call, prompt in zip(body.calls, body.prompts(), strict=True):
            logits = logits_of(plain_model, call, prompt) / call.temperature
            for at, token in enumerate(unpack_ids(call.completion_ids)):
                if call.loss_mask is None or call.loss_mask[at]:
                    kept = call.candidates.id_lists()[at] if call.candidates else slice(None)
                    terms.append(-encoded.group.rollouts[call.rollout].advantage * over(logits[at], kept)[token])
    learner = Learner(make_config(tiny_model), World(), TEXT)
    learner.policy.chunk_logits = rows_at_once * learner.policy.vocabulary
    (found,), metrics = learner_gradients(learner, [groups], step=1)
    assert relative_error(found, gradient_of(plain_model, terms)) < 1e-4
    assert metrics.row()["logprob_gap_max"] < 1e-4


def test_the_kl_penalty_compares_both_models_over_the_kept_set(tiny_model, plain_model):
    groups = [narrowed(plain_model, group, random.Random(0)) for group in random_groups(plain_model, 0)]
    (plain,), _ = learner_gradients(make_config(tiny_model), [groups])
    (penalised,), _ = learner_gradients(make_config(tiny_model, trainer={"algorithm": {"kl_weight": 1}}), [groups])
    assert relative_error(penalised, plain) < 1e-4  # the policy is still its reference


def test_score_centering_subtracts_the_masked_scores_mean_under_the_sampler(tiny_model, plain_model):
    """The sampler is off only on the listed tokens, so the mean over the whole vocabulary is the exact answer."""
    prompt, listed = list(range(10, 30)), [1, 2, 3, 4]
    encoded = make_group(plain_model, [[(prompt, [token])] for token in (1, 2, 3, 50)], [1, -2, 0.5, 3])
    policy = plain_model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    shift = torch.zeros_like(policy).index_put((torch.tensor(listed),), torch.tensor([2.0, 0.3, -2.5, 1.5]))
    sampler = (policy.detach() + shift).log_softmax(-1)
    ratio = (policy.detach() - sampler).exp()
    weight = ratio * ((ratio >= 0.5) & (ratio <= 5))
    assert [bool(weight[token]) for token in (1, 2, 3, 4, 50)] == [False, True, False, False, True]
    mean = (sampler.exp() * weight) @ policy
    terms = [-a * (weight[token] * policy[token] - mean) for token, a in [(1, 1), (2, -2), (3, 0.5), (50, 3)]]

    group = with_candidates(encoded, lambda *_: [(sampler, listed)], exhaustive=False)
    (found,), metrics = learner_gradients(make_config(tiny_model, trainer=CENTERING), [[group]])
    assert relative_error(found, gradient_of(plain_model, terms)) < 1e-4
    assert metrics.row()["masked_share"] == 0.5


def test_groups_sampled_for_another_loss_are_not_centered_and_it_says_so_once(tiny_model, plain_model):
    groups, warnings = random_groups(plain_model, 0, noise=0), []
    sink = logger.add(warnings.append, level="WARNING")
    (found,), _ = learner_gradients(make_config(tiny_model, trainer=CENTERING), [groups])
    logger.remove(sink)
    assert relative_error(found, learner_gradients(make_config(tiny_model), [groups])[0][0]) < 1e-4
    assert sum("not centered" in warning for warning in warnings) == 1


def test_a_candidate_outside_the_vocabulary_is_refused(tiny_model, plain_model):
    encoded = make_group(plain_model, [[([7] * 9, [5])]], [1])
    group = with_candidates(encoded, lambda *_: [(torch.zeros(10**6), [5, 999_999])], exhaustive=True)
    with pytest.raises(RunError, match="token id 999999"):
        learner_gradients(make_config(tiny_model), [[group]])
