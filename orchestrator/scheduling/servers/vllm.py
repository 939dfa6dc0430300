"""The `BackendClient` for vLLM's routes, which the embedded server has too."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import msgspec

from contracts.config.inference import InferenceConfig
from inflight_common.errors import ConfigError
from inflight_common.http import Connections, TransportError
from orchestrator.protocol.replies import Choice, error_message
from orchestrator.scheduling.servers.backend import ADAPTER, ServedModel, ServerError

_BASE_LABEL = "default"  # what a server calls the weights it started with
_INCOMPLETE_LABEL = "incomplete"
_LAST_WORDS_S = 1.0  # a busy engine gets to a request later, though we have hung up

T = TypeVar("T")


class _NoRouteError(ConfigError):
    pass


class VllmClient:
    def __init__(self, client: Connections, url: str, key: str, config: InferenceConfig) -> None:
        self.url = url
        self._root = url.removesuffix("/v1")
        self._api = url.removeprefix(self._root)
        self._client = client
        self._key = key
        self._config = config

    async def check_health(self) -> None:
        await self._request("GET", "/health")

    async def models(self) -> list[ServedModel]:
        return _field(await self._request("GET", f"{self._api}/models"), "data", list[ServedModel])

    async def model(self) -> ServedModel:
        if base := next((model for model in await self.models() if model.parent is None), None):
            return base
        raise ServerError("it lists no model")

    async def ids(self, text: str) -> list[int]:
        request = {"prompt": text, "add_special_tokens": False}
        return _field(await self._request("POST", "/tokenize", request), "tokens", list[int])

    async def label(self) -> str:
        return _field(await self._request("GET", "/weight_info"), "weight_version", str)

    async def has_base_weights(self) -> bool:
        return await self.label() == _BASE_LABEL

    async def controls_are_open(self) -> bool:
        with anyio.move_on_after(5), suppress(TransportError):
            return (await self._client.request("GET", f"{self._root}/weight_info"))[0] == 200
        return False

    async def copies(self) -> int:
        """Its metrics list those that this address reaches."""
        with suppress(ConfigError):
            metrics = await self._request("GET", "/metrics")
            return len(set(re.findall(rb'^vllm:num_requests_running\{.*engine="(\d+)"', metrics, re.MULTILINE))) or 1
        return 1

    async def checksums(self, adapter: bool) -> dict[str, str] | None:
        route = "/adapter_checksums" if adapter else "/weight_checker"
        with suppress(_NoRouteError):
            content = await self._request("POST", route, {"action": "checksum"}, self._config.reload_timeout_s)
            return _field(content, "checksums", dict[str, str])
        return None

    async def rebuild(self, published: str) -> str:
        """Has it apply patches on its own disk, while it serves. Returns the folder that this gives."""
        try:
            request = {"weights_path": published}
            content = await self._request("POST", "/stage_weights", request, self._config.reload_timeout_s)
        except _NoRouteError:
            raise ConfigError(
                f'{self.url} can\'t apply patches. Start it with `inference CONFIG`, or set weights.transfer = "whole".'
            ) from None
        return _field(content, "weights_path", str)

    async def load(
        self,
        label: str,
        weights: str | None = None,
        adapter: str | None = None,
        check: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        slow_s = self._config.reload_timeout_s
        clear_cache = str(self._config.recompute_on_update).lower()
        if folder := weights or adapter:
            with suppress(_NoRouteError):
                await self._request("POST", "/prefetch_weights", {"weights_path": folder}, slow_s)
        try:
            await self._request("POST", f"/pause?mode=keep&clear_cache={clear_cache}", timeout_s=slow_s)
            if weights:
                reload = {"method": "reload_weights", "kwargs": {"weights_path": weights}}
                await self._request("POST", "/collective_rpc", reload, slow_s)
            if adapter:
                lora = {"lora_name": ADAPTER, "lora_path": adapter, "load_inplace": True}
                await self._request("POST", "/v1/load_lora_adapter", lora, slow_s)
            if check:
                await check()
            await self._request("POST", "/update_weight_version", {"new_version": label}, slow_s)
            await self._request("POST", "/resume", timeout_s=slow_s)
        except BaseException:
            await self._leave_running(may_have_changed=bool(folder))
            raise

    async def _leave_running(self, may_have_changed: bool) -> None:
        """A paused server would hold every request for ever. The label keeps anyone from trusting half a reload."""
        with anyio.CancelScope(shield=True):
            if may_have_changed:
                with suppress(ServerError, ConfigError):
                    label = {"new_version": _INCOMPLETE_LABEL}
                    await self._request("POST", "/update_weight_version", label, _LAST_WORDS_S)
            with suppress(ServerError, ConfigError):
                await self._request("POST", "/resume", timeout_s=_LAST_WORDS_S)

    async def score(self, model: str, ids: list[int]) -> list[float]:
        request = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        request["priority"] = -1  # ahead of the rollouts that wait
        content = await self._request("POST", "/v1/completions", request, self._config.reload_timeout_s)
        try:
            return _field(content, "choices", list[Choice])[0].logprobs_of_prompt(ids)
        except (LookupError, ValueError):
            raise ServerError("it gave no prompt_logprobs") from None

    async def _request(self, method: str, path: str, body: Any = None, timeout_s: float | None = None) -> bytes:
        timeout_s = timeout_s or self._config.health_timeout_s
        route, sent = path.partition("?")[0], b"" if body is None else msgspec.json.encode(body)
        try:
            with anyio.fail_after(timeout_s):
                status, content = await self._client.request(method, self._root + path, sent, self._key)
        except TimeoutError:
            raise ServerError(f"{route} gave no answer in {timeout_s:g} s") from None
        except TransportError as error:
            raise ServerError(f"it can't be reached ({route}: {error})") from None
        if status in (401, 403):
            raise ConfigError(
                f"{self.url} refuses the key, so it may belong to another run. "
                f"Export its key as {self._config.api_key_env}, or use another server or port."
            )
        if status == 404 and route.endswith("/models"):
            raise ConfigError(f"{self.url} is not an OpenAI-compatible server. Check the address, as in host:port/v1.")
        if status == 404 and route != "/v1/completions":
            raise _NoRouteError(
                f"{self.url} has no {route}, so it can't take new weights. Start it with `inference CONFIG`, "
                "or start vLLM with VLLM_SERVER_DEV_MODE=1 (for LoRA, also VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)."
            )
        if not 200 <= status < 300:
            raise ServerError(f"{route} answered HTTP {status}: {error_message(content)}")
        return content


def _field(content: bytes, name: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(msgspec.json.decode(content, type=dict[str, msgspec.Raw])[name], type=kind)
    except (msgspec.DecodeError, KeyError) as error:
        raise ServerError(f'its reply is not vLLM\'s: it has no valid "{name}" ({error})') from None
