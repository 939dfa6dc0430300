"""One suite for both servers: what a run relies on, asked through the official client and checked against torch."""

import httpx
import openai
import pytest

from testkit.servers import running_server
from tests.inference.conformance.harness import CONTEXT, Control, Models

_PARTS = ("chat", "errors", "generation", "replies", "updates")
pytest.register_assert_rewrite(*(f"{__package__}.{name}" for name in _PARTS))


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(request, models, tmp_path_factory):
    settings = {"model.max_seq_len": CONTEXT, "model.chat_template": str(models.template), "trainer.lora.rank": 4}
    folder = tmp_path_factory.mktemp(request.module.BACKEND)
    with running_server(models.taught.folder, folder, request.module.BACKEND, settings=settings) as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url, api_key=server.key, max_retries=0, timeout=240) as client:
        yield client


@pytest.fixture
def chat(client, server):
    """Ask for a reply to a text or to messages. `extra` holds the fields that vLLM adds to OpenAI's."""

    def ask(messages, extra=None, **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        options = {"model": server.model, "max_tokens": 64, "logprobs": True, **options}
        return client.chat.completions.create(
            messages=messages, extra_body={"return_token_ids": True, **(extra or {})}, **options
        )

    return ask


@pytest.fixture
def complete(client, server):
    def ask(prompt, extra=None, **options):
        options = {"model": server.model, "max_tokens": 8, "logprobs": 0, **options}
        return client.completions.create(
            prompt=prompt, extra_body={"return_token_ids": True, **(extra or {})}, **options
        )

    return ask


@pytest.fixture
def control(server, models):
    """The routes beyond OpenAI's. The server gets its first weights back afterwards."""
    with httpx.Client(base_url=server.root, headers={"Authorization": f"Bearer {server.key}"}, timeout=240) as http:
        control = Control(http)
        yield control
        control.update(models.taught.folder, "0", clear_cache=True)
