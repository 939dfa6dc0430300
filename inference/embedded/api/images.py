"""The images of a chat request, and their places in its prompt. Only data URLs are read."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from contracts.config import Config
from inference.embedded.api.protocol import ApiError
from inference.embedded.model.runner import Runner
from inflight_common.extras import require
from inflight_common.images import upright, url_bytes
from inflight_models.families import towers
from inflight_models.sight import Picture, Sight

if TYPE_CHECKING:
    from inflight_models.processing import ImageProcessor

_RECENT = 32  # a group's rollouts send the same ones


class ImageReader:
    def __init__(self, config: Config, runner: Runner, command: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        """`command` has the engine's thread do something."""
        self._config, self._runner, self._command = config, runner, command
        self._processor: ImageProcessor | None = None  # once an image has come
        self._refusal = ""
        self._opening = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "images")  # one, so that a group's image is decoded once
        self._picture = lru_cache(_RECENT)(self._read)

    async def expand(self, render: Callable[[], str], urls: list[str]) -> tuple[str, list[Picture]]:
        """The prompt, in which each image takes up its room. A blind model is refused before its template can fail."""
        if not urls:
            return render(), []
        marker = (await self._open()).marker
        first, *rest = render().split(marker)
        if len(rest) != len(urls):
            raise ApiError(
                f"The messages have {len(urls)} images, and the prompt has {len(rest)} places for one. Either the "
                f"chat template does not show an image in that role, or a text spells {marker}.",
                param="messages",
            )
        try:
            pictures = await asyncio.wrap_future(self._thread.submit(lambda: list(map(self._picture, urls))))
        except ValueError as error:  # the processor's too, as for an image that is far longer than wide
            raise ApiError(f"Can't read the messages: {error}.", param="messages") from None
        return first + "".join(
            each.footprint.text + after for each, after in zip(pictures, rest, strict=True)
        ), pictures

    def sight(self, prompt: list[int], pictures: list[Picture]) -> Sight | None:
        try:
            return self._processor.sight(prompt, pictures) if pictures and self._processor else None
        except ValueError as error:
            raise ApiError(f"A text spells a token that is kept for images: {error}.", param="messages") from None

    async def _open(self) -> "ImageProcessor":
        async with self._opening:
            if not (self._processor or self._refusal):
                try:
                    self._processor = await self._command(self._load)
                except (ValueError, NotImplementedError, KeyError) as error:
                    self._refusal = f"The model {self._config.model.name} can't be shown images: {error}."
        if not self._processor:
            raise ApiError(self._refusal, param="messages")
        return self._processor

    def _load(self) -> "ImageProcessor":
        from inflight_models.processing import ImageProcessor  # transformers' processors take a while to import

        if towers(self._runner.model):
            require("torchvision", "images")
        model = self._config.model
        processor = ImageProcessor(model.name, self._runner.model.config, model.image_options)
        self._runner.accept_images(processor)
        return processor

    def _read(self, url: str) -> Picture:
        assert self._processor
        return self._processor.picture(upright(url_bytes(url), self._config.limits.image_megapixels))
