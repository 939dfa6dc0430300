from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from contracts.limits import MOST_TOP_K
from contracts.records import unpack_floats
from orchestrator.protocol.messages import Sampling
from orchestrator.protocol.replies import Logprobs
from orchestrator.worker.calls.candidates import candidate_fields, read_candidates
from tests.inference.conformance.harness import ACCENTS, COUNTING, close_to, streamed_tokens

PROMPT = [40, 41, 42, 43, 44]
TO_THE_LIMIT = {"ignore_eos": True}


def logprobs_of(choice):
    return [entry.logprob for entry in choice.logprobs.content]


def test_models_lists_the_model_under_its_configured_name(client, server):
    assert server.model in [model.id for model in client.models.list()]


def test_chat_gives_text_ids_and_usage(chat, models):
    reply = chat("count", temperature=0)
    choice = reply.choices[0]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", COUNTING, "stop")
    assert reply.prompt_token_ids == models.chat_ids([{"role": "user", "content": "count"}])
    assert choice.token_ids == [*models.tokenizer.encode(COUNTING), models.tokenizer.eos_token_id]
    assert len(choice.logprobs.content) == len(choice.token_ids)
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    assert reply.usage.completion_tokens == len(choice.token_ids)


def test_completions_take_text_or_ids(complete, models):
    ids = models.tokenizer.encode("user says")
    by_text, by_ids = (complete(prompt, temperature=0).choices[0] for prompt in ("user says", ids))
    assert by_text.prompt_token_ids == by_ids.prompt_token_ids == ids
    assert by_text.token_ids == by_ids.token_ids
    assert by_text.token_ids == models.taught.distributions(ids, by_text.token_ids).argmax(-1).tolist()


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_the_token_limit_cuts_a_reply(chat, limit):
    choice = chat("count", temperature=0, **{"max_tokens": None, limit: 3}).choices[0]
    assert (choice.message.content, choice.finish_reason, len(choice.token_ids)) == ("one", "length", 3)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_chat_logprobs_are_those_of_a_plain_forward_pass(chat, models, temperature):
    reply = chat("zq?", TO_THE_LIMIT, temperature=temperature, max_tokens=48, n=4)
    for choice in reply.choices:
        expected = models.taught.logprobs(reply.prompt_token_ids, choice.token_ids, temperature)
        assert logprobs_of(choice) == close_to(expected)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_requests_of_many_lengths_at_once_do_not_disturb_each_other(complete, models, temperature):
    prompts = [[(7 * position + length) % 250 for position in range(length)] for length in (1, 2, 17, 130, 131, 300)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = pool.map(lambda ids: complete(ids, TO_THE_LIMIT, temperature=temperature, max_tokens=20), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        choice = reply.choices[0]
        assert len(choice.token_ids) == 20
        assert choice.logprobs.token_logprobs == close_to(models.taught.logprobs(prompt, choice.token_ids, temperature))


def test_samples_follow_the_models_distribution_and_not_its_generation_config(complete, models):
    draws = 256
    tokens = [choice.token_ids[0] for choice in complete(PROMPT, max_tokens=1, n=draws).choices]
    logprobs = models.taught.distributions(PROMPT, [0])[0]
    # The mean log-probability of true samples is minus the entropy, give or take its standard error.
    mean = logprobs.exp() @ logprobs
    error = (logprobs.exp() @ (logprobs - mean) ** 2 / draws) ** 0.5
    assert abs(logprobs[tokens].mean() - mean) < 6 * error


def test_n_gives_that_many_different_choices(complete):
    reply = complete(PROMPT, TO_THE_LIMIT, n=3, temperature=2.0, max_tokens=16)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    assert reply.usage.completion_tokens == 48


def test_a_seed_repeats_a_sample(complete):
    first, again, other = (
        complete(PROMPT, TO_THE_LIMIT, seed=seed, temperature=2.0, max_tokens=16).choices[0].token_ids
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(("extra", "options"), [({"top_k": 1}, {}), ({}, {"top_p": 1e-4})])
def test_top_k_and_top_p_narrow_sampling_and_renormalise(complete, extra, options):
    choice = complete(PROMPT, extra, temperature=2.0, **options).choices[0]
    assert choice.token_ids == complete(PROMPT, temperature=0).choices[0].token_ids
    assert choice.logprobs.token_logprobs == close_to([0] * len(choice.token_ids))


@pytest.mark.parametrize("route", ["chat", "complete"])
@pytest.mark.parametrize(("top_k", "top_p", "likeliest"), [(5, 1, 0), (20, 0.8, 0), (MOST_TOP_K, 1, 0), (None, 1, 8)])
def test_the_tokens_that_it_chose_among_can_be_read(chat, complete, models, route, top_k, top_p, likeliest):
    sampling = Sampling(6, 2.0, top_p, top_k, [], {})
    extra = candidate_fields(sampling, likeliest, chat=route == "chat") | {"top_k": top_k or 0} | TO_THE_LIMIT
    reply = (chat if route == "chat" else complete)("count", extra, temperature=2.0, top_p=top_p, max_tokens=6, seed=1)
    choice = reply.choices[0]
    prompt = (reply if route == "chat" else choice).prompt_token_ids
    found = read_candidates(
        choice.token_ids, msgspec.convert(choice.logprobs.model_dump(), Logprobs), sampling, likeliest
    )
    expected_ids, expected_logprobs = [], []
    for logprobs in models.taught.distributions(prompt, choice.token_ids, 2.0):
        values, ids = logprobs.topk(top_k or likeliest)
        if top_k:
            count = int((values.softmax(-1).cumsum(-1) - values.softmax(-1) < top_p).sum())
            values, ids = values[:count].log_softmax(-1), ids[:count]
        expected_ids.append(sorted(ids.tolist()))
        expected_logprobs += values.tolist()
    assert list(map(sorted, found.id_lists())) == expected_ids
    assert unpack_floats(found.logprobs) == close_to(expected_logprobs)


def test_a_stop_string_leaves_the_text_but_stays_in_the_ids(chat, models):
    choice = chat("count", temperature=0, stop=["never", " tw"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one", "stop")
    assert choice.token_ids == models.tokenizer.encode("one tw")
    assert len(choice.logprobs.content) == len(choice.token_ids)


@pytest.mark.parametrize(("question", "stop", "text"), [("count", [" tw"], "one"), ("sign", [], ACCENTS)])
def test_a_stream_adds_up_to_the_whole_reply(chat, question, stop, text):
    whole = chat(question, temperature=0, stop=stop)
    *chunks, last = chat(question, temperature=0, stop=stop, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    sampled = [choice for choice in choices if getattr(choice, "token_ids", None)]
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content == text
    assert [token for choice in sampled for token in choice.token_ids] == whole.choices[0].token_ids
    assert [value for choice in sampled for value in logprobs_of(choice)] == close_to(logprobs_of(whole.choices[0]))
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_a_stream_keeps_several_choices_apart(complete, models):
    chunks = list(complete(PROMPT, TO_THE_LIMIT, n=2, temperature=2.0, stream=True))
    assert chunks[0].choices[0].prompt_token_ids == PROMPT
    for index in (0, 1):
        ids, logprobs = streamed_tokens(chunk for chunk in chunks if chunk.choices[0].index == index)
        assert len(ids) == 8
        assert logprobs == close_to(models.taught.logprobs(PROMPT, ids, 2.0))


def test_prompt_logprobs_ignore_the_temperature_and_the_prefix_cache(complete, models):
    prompt = list(range(200))
    complete(prompt)
    first, *entries = complete(prompt, {"prompt_logprobs": 0}, temperature=0.6, max_tokens=1).choices[0].prompt_logprobs
    assert first is None
    served = [entry[str(token)]["logprob"] for token, entry in zip(prompt[1:], entries, strict=True)]
    assert served == close_to(models.taught.logprobs(prompt[:1], prompt[1:]))
