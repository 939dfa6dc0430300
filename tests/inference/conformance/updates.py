"""New weights and adapters, arriving while requests run."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import anyio
import openai
import pytest

from contracts.config.inference import InferenceConfig
from inflight_common.http import Connections
from orchestrator.scheduling.servers.vllm import ServerError, VllmClient
from tests.inference.conformance.harness import TOLERANCE, close_to, streamed_tokens

PROMPT = [40, 41, 42, 43, 44]
LONG_PROMPT = [position % 250 for position in range(300)]  # vLLM caches whole blocks only
TO_THE_LIMIT = {"ignore_eos": True}
LONG_REPLY = 400


def assert_served_by(reference, reply):
    choice = reply.choices[0]
    assert choice.logprobs.token_logprobs == close_to(reference.logprobs(choice.prompt_token_ids, choice.token_ids))


def first_difference(served, expected):
    """Where the served log-probabilities stop being the expected ones."""
    differing = [at for at, pair in enumerate(zip(served, expected, strict=True)) if abs(pair[0] - pair[1]) > TOLERANCE]
    assert differing, "the update never took effect"
    return differing[0]


def test_a_reload_changes_the_weights_and_the_label(complete, control, models):
    control.update(models.other.folder, "7")
    assert control.http.get("/weight_info").json()["weight_version"] == "7"
    assert_served_by(models.other, complete(PROMPT))
    control.update(models.taught.folder, "8")
    assert_served_by(models.taught, complete(PROMPT))


def test_checksums_follow_the_live_weights(control, models):
    first = control.checksums()
    control.post("/prefetch_weights", {"weights_path": str(models.other.folder)})
    control.post("/update_weight_version", {"new_version": "1"})
    assert control.checksums() == first
    control.update(models.other.folder, "2")
    assert control.checksums() != first
    control.update(models.taught.folder, "3")
    assert control.checksums() == first
    norm = hashlib.sha256(models.taught.model.model.norm.weight.detach().numpy()).hexdigest()
    assert [digest for name, digest in first.items() if name.endswith(":model.norm.weight")] == [norm]


def test_checksums_follow_the_live_adapter(control, models):
    found = []
    for adapter in (*models.adapters, models.adapters[0]):
        control.load_adapter(adapter.folder)
        found.append(control.checksums("/adapter_checksums"))
    assert found[0] == found[2] != found[1]
    control.post("/v1/unload_lora_adapter", {"lora_name": "adapter"})


def test_the_orchestrator_can_probe_and_leaves_no_server_paused(server, control, models, tmp_path):
    async def act():
        async with Connections() as client:
            ours = VllmClient(client, server.url, server.key, InferenceConfig())
            with pytest.raises(ServerError):
                await ours.load("1", weights=str(tmp_path / "gone"))
            found = await ours.label(), control.http.get("/is_paused").json()["is_paused"], await ours.copies()
            await ours.load("2", weights=str(models.other.folder))
            return found, await ours.score(server.model, PROMPT)

    found, probe = anyio.run(act)
    assert found == ("incomplete", False, 1)
    assert probe == close_to(models.other.logprobs(PROMPT[:1], PROMPT[1:]))


@pytest.mark.parametrize("clear_cache", [False, True])
def test_a_running_request_goes_on_with_the_new_weights(complete, control, models, clear_cache):
    control.post("/update_weight_version", {"new_version": "0"})
    extra = TO_THE_LIMIT | {"return_weight_versions": True}
    stream = control.pause_during(lambda: complete(PROMPT, extra, max_tokens=LONG_REPLY, stream=True), clear_cache)
    control.update(models.other.folder, "1")
    chunks = list(stream)
    ids, served = streamed_tokens(chunks)
    assert len(ids) == len(served) == LONG_REPLY

    switch = first_difference(served, models.taught.logprobs(PROMPT, ids))
    assert switch > 0
    before, after = PROMPT + ids[:switch], ids[switch:]
    if clear_cache:
        assert served[switch:] == close_to(models.other.logprobs(before, after))
    else:
        assert served[switch:] == close_to(models.other.logprobs_on_cache_of(models.taught, before, after))

    spans = getattr(chunks[-1].choices[0], "weight_versions", None)
    if spans is None:  # older releases of vLLM give none, so a client has to do without
        assert control.http.get("/version").json()["version"].startswith("0.32.")
    else:
        assert spans == [
            {"version": "0", "start": 0, "end": switch},
            {"version": "1", "start": switch, "end": len(ids)},
        ]


def test_a_paused_server_is_healthy_and_holds_new_requests(complete, control, models):
    control.pause()
    control.pause()  # a client that lost a reply asks again
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(complete, PROMPT)
            with pytest.raises(TimeoutError):
                held.result(timeout=0.5)
            assert control.http.get("/health").status_code == 200
            assert control.http.get("/is_paused").json() == {"is_paused": True}
            control.reload(models.other.folder)
        finally:
            control.resume()
        assert_served_by(models.other, held.result())
    control.resume()
    assert control.http.get("/is_paused").json() == {"is_paused": False}


def test_a_new_salt_never_reads_an_older_versions_cache(complete, control, models):
    assert_served_by(models.taught, complete(LONG_PROMPT, {"cache_salt": "run-0"}))
    control.update(models.other.folder, "1")
    assert_served_by(models.other, complete(LONG_PROMPT, {"cache_salt": "run-1"}))


def test_clearing_the_cache_does_without_a_salt(complete, control, models):
    complete(LONG_PROMPT)
    control.update(models.other.folder, "1", clear_cache=True)
    assert_served_by(models.other, complete(LONG_PROMPT))


def test_reloading_from_a_missing_folder_fails_and_the_server_goes_on(complete, control, models, tmp_path):
    control.pause()
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path / "gone")}}
    # vLLM drops the connection on which it failed.
    assert control.http.post("/collective_rpc", json=body, headers={"Connection": "close"}).is_error
    control.reload(models.other.folder)
    control.resume()
    assert_served_by(models.other, complete(PROMPT))


def test_an_adapter_is_served_under_its_name_until_it_is_unloaded(client, complete, control, models):
    for adapter in models.adapters:
        control.load_adapter(adapter.folder)
        assert_served_by(adapter, complete(PROMPT, model="adapter"))
    assert "adapter" in [model.id for model in client.models.list()]
    assert_served_by(models.taught, complete(PROMPT))
    control.post("/v1/unload_lora_adapter", {"lora_name": "adapter"})
    with pytest.raises(openai.NotFoundError):
        complete(PROMPT, model="adapter")


def test_a_running_request_survives_a_new_adapter(complete, control, models):
    old, new = models.adapters
    control.load_adapter(old.folder)
    options = {"model": "adapter", "max_tokens": 200, "stream": True}
    stream = control.pause_during(lambda: complete(PROMPT, TO_THE_LIMIT, **options), clear_cache=True)
    control.load_adapter(new.folder)
    control.resume()
    ids, served = streamed_tokens(stream)
    assert len(ids) == 200
    for value, *either in zip(served, old.logprobs(PROMPT, ids), new.logprobs(PROMPT, ids), strict=True):
        assert value in [close_to(expected) for expected in either]
    assert_served_by(new, complete(PROMPT, model="adapter"))
    control.post("/v1/unload_lora_adapter", {"lora_name": "adapter"})


def test_loading_a_missing_adapter_fails(control, tmp_path):
    body = {"lora_name": "gone", "lora_path": str(tmp_path / "gone")}
    assert control.http.post("/v1/load_lora_adapter", json=body).is_error
