import random

import pytest
import torch

from tests.inference.embedded.harness import (
    drain,
    error_against,
    generate,
    plain_logprobs,
    random_model,
    start_engine,
    submit,
    tokens,
)

pytestmark = pytest.mark.quick

PROMPT = list(range(1, 41))


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture
def engine(model):
    return start_engine(model)


def test_what_requests_have_in_common_is_computed_once_even_within_a_step(engine):
    sequences = [submit(engine, [*PROMPT, ending, 99], 1, seed) for ending in (50, 51, 52) for seed in range(8)]
    engine.turn()
    assert all(sequence.finished for sequence in sequences)
    assert engine.computed_tokens == len(PROMPT) + 3 * 2


def test_sequences_that_sample_alike_share_their_rows(engine):
    for _ in range(8):
        submit(engine, PROMPT, max_tokens=5, seed=1)
    drain(engine)
    assert (engine.computed_tokens, engine.sampled_tokens) == (len(PROMPT) + 4, 8 * 5)


def test_a_later_turn_computes_only_what_it_adds(engine, model):
    first = generate(engine, PROMPT, max_tokens=5)
    second = generate(engine, [*first.ids, 7, 8, 9], max_tokens=1)
    assert engine.computed_tokens == len(second.prompt)
    assert error_against(model, second) < 1e-4


@pytest.mark.parametrize(("salt", "computed"), [("a", 1), ("b", len(PROMPT)), (None, len(PROMPT))])
def test_the_salt_partitions_the_cache(engine, salt, computed):
    generate(engine, PROMPT, max_tokens=1, salt="a")
    generate(engine, PROMPT, max_tokens=1, salt=salt)
    assert engine.computed_tokens == len(PROMPT) + computed


def test_a_full_cache_drops_what_was_used_longest_ago(model):
    engine = start_engine(model, cache_tokens=2 * len(PROMPT))
    for salt in "abaca":
        generate(engine, PROMPT, max_tokens=1, salt=salt)
    assert engine.computed_tokens == 3 * len(PROMPT) + 2


def test_a_short_request_joins_a_running_batch_and_leaves_it_first(engine):
    long = submit(engine, PROMPT, max_tokens=50)
    engine.turn()
    short = submit(engine, [9, 8, 7], max_tokens=2)
    engine.turn()
    engine.turn()
    assert (short.finished, long.finished, len(long.sampled)) == (True, False, 3)


def test_a_seeded_sequence_does_not_depend_on_its_neighbours_and_unseeded_ones_differ(engine, model):
    alone = generate(engine, PROMPT, max_tokens=12, seed=5)
    for seed in range(9):
        submit(engine, PROMPT[seed:], max_tokens=seed + 1, seed=seed)
    assert generate(engine, PROMPT, max_tokens=12, seed=5).ids == alone.ids
    first, second = (generate(start_engine(model), PROMPT, max_tokens=12, seed=None) for _ in range(2))
    assert first.ids != second.ids


@pytest.mark.parametrize("recompute", [False, True])
def test_an_update_lands_between_two_tokens_and_no_new_request_reads_the_old_cache(engine, model, recompute):
    new, running = random_model(seed=1), submit(engine, PROMPT, max_tokens=8)
    for _ in range(3):
        engine.turn()
    engine.runner.model.load_state_dict(new.state_dict())
    engine.scheduler.forget_cache(recompute=recompute)
    engine.version = "1"
    follower = generate(engine, running.ids.copy())
    assert running.versions == ["default"] * 3 + ["1"] * 5
    assert (error_against(new, running, start=3) < 1e-4) == recompute
    assert error_against(new, follower) < 1e-4


def test_a_token_sampled_across_an_update_is_not_found_behind_another_prompt(engine, model):
    running = submit(engine, PROMPT, max_tokens=4)
    engine.turn()
    engine.scheduler.forget_cache(recompute=False)
    drain(engine)
    # Its prompt's slots are empty again, and one of these tokens takes the last of them.
    other = [token + 50 for token in PROMPT]
    generate(engine, other, max_tokens=1)
    followers = [submit(engine, [*other[:end], running.sampled[0].id, 7], 1) for end in range(1, len(other) + 1)]
    drain(engine)
    assert max(error_against(model, sequence) for sequence in followers) < 1e-4


def test_a_prompt_that_an_update_finds_half_computed_starts_again(model):
    engine, new = start_engine(model, step_tokens=16), random_model(seed=1)
    sequence = submit(engine, PROMPT, prompt_logprobs=0)
    engine.turn()
    engine.runner.model.load_state_dict(new.state_dict())
    engine.scheduler.forget_cache(recompute=False)
    drain(engine)
    assert error_against(new, sequence) < 1e-4
    assert [token.logprob for token in sequence.prompt_scores] == pytest.approx(plain_logprobs(new, PROMPT), abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_cache_far_too_small_changes_no_result_and_leaks_no_slot(model, seed):
    rng = random.Random(seed)
    engine = start_engine(model, cache_tokens=64, step_tokens=rng.choice([7, 32, 512]))
    texts, sequences = [[]], []
    for _ in range(30):
        prompt = rng.choice(texts)[: rng.randrange(30)] + tokens(rng, rng.choice([0, 1, 9])) or [1]
        options = {"salt": rng.choice("aab"), "prompt_logprobs": rng.choice([None, None, None, 0])}
        sequences.append(submit(engine, prompt, rng.randint(1, 24), rng.randrange(3), **options))
        texts.append(sequences[-1].ids)
        if rng.random() < 0.15:
            rng.choice(sequences).cancelled = True
        if rng.random() < 0.1:
            engine.scheduler.forget_cache(recompute=rng.random() < 0.5)
        for _ in range(rng.choice([0, 0, 4])):
            engine.turn()
    drain(engine)
    assert engine.scheduler.preemptions
    assert engine.scheduler.cache.room == 64
    for sequence in (sequence for sequence in sequences if not sequence.cancelled):
        assert len(sequence.sampled) == sequence.settings.max_tokens
        assert error_against(model, sequence) < 1e-4
        if sequence.settings.prompt_logprobs is not None:
            assert [token.id for token in sequence.prompt_scores] == sequence.prompt[1:]


def test_diverged_weights_fail_requests_and_leave_nothing_behind(engine, model):
    engine.runner.model.model.embed_tokens.weight.fill_(torch.nan)
    failed = generate(engine, PROMPT)
    assert (failed.progress.finish_reason, failed.sampled) == ("error", [])
    assert "not finite" in failed.error
    engine.runner.model.load_state_dict(model.state_dict())
    engine.scheduler.forget_cache(recompute=False)
    sequences = [submit(engine, PROMPT[start : 2 * start]) for start in (1, 3, 4)]
    drain(engine)
    assert max(error_against(model, sequence) for sequence in sequences) < 1e-4


def test_running_out_of_memory_fails_the_step_and_caches_none_of_it(engine, model):
    def fail(*_):
        raise torch.OutOfMemoryError

    with engine.runner.model.model.layers[1].register_forward_pre_hook(fail):
        assert "out of memory" in generate(engine, PROMPT).error
    assert error_against(model, generate(engine, PROMPT)) < 1e-4


def test_an_urgent_request_passes_the_queue_though_the_engine_is_full(monkeypatch):
    monkeypatch.setattr("inference.embedded.engine.scheduler.MAX_RUNNING", 2)
    engine = start_engine(random_model())
    rollouts = [submit(engine, [1, 2], max_tokens=20, seed=seed) for seed in range(5)]
    engine.turn()
    probe = submit(engine, [3, 4, 5], max_tokens=1, prompt_logprobs=0, priority=-1)
    engine.turn()
    assert probe.finished
    assert [len(sequence.sampled) for sequence in rollouts] == [2, 2, 0, 0, 0]
