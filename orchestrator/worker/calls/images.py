"""The images that a rollout's calls were sent: checked, made upright, and known by their hashes."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import anyio
import msgspec

from contracts import limits
from contracts.records import IMAGE_REFERENCE, Message
from inflight_common.images import ImageError, data_url, part_url, upright, url_bytes

_RECENT = 32  # a group's rollouts send the same ones
_QUOTED_DATA_URL = re.compile(rb'"data:[^"]*"')
_TEXT_PARTS = ("text", "refusal", "thinking")


class StoredImage(NamedTuple):
    digest: str
    content: bytes


class Images:
    def __init__(self) -> None:
        self.by_url: dict[str, StoredImage] = {}  # as the environment gave it

    async def prepare(self, messages: list[Message]) -> tuple[list[Message], list[str]]:
        """The messages as a server gets them, and the digests of their images, in order."""
        parts = _parts(messages)
        if other := next((each for each in parts if _is_other_media(each)), None):
            raise ImageError(
                f"a message has a part of the type {other.get('type')!r:.40}. Only text and image_url can be "
                "trained on: make an image's part with inflight_rl.env.image"
            )
        if not (urls := [url for part in parts if (url := part_url(part)) is not None]):
            return messages, []
        for url in urls:
            if url not in self.by_url:
                self.by_url[url] = await anyio.to_thread.run_sync(_read, url)

        def sent(part: Any) -> Any:
            digest, content = self.by_url[str(part_url(part))]
            return {"type": "image_url", "image_url": {"url": data_url(content)}, "uuid": digest}

        return _with_images(messages, sent), [self.by_url[url].digest for url in urls]


def has_images(messages: Sequence[Message]) -> bool:
    return any(part_url(part) is not None for part in _parts(messages))


def salted(messages: list[Message], salt: str) -> list[Message]:
    """vLLM caches what its tower made of an image by `uuid` alone, which would outlive an update of the tower."""
    return _with_images(messages, lambda part: {**part, "uuid": f"{part['uuid']}-{salt}"})


def by_reference(documents: Iterable[bytes], images: Mapping[str, StoredImage]) -> list[bytes]:
    """JSON, in which each of those images is named by its digest."""
    names = {msgspec.json.encode(url): f'"{IMAGE_REFERENCE}{each.digest}"'.encode() for url, each in images.items()}
    return [_QUOTED_DATA_URL.sub(lambda url: names.get(url[0], url[0]), each) if names else each for each in documents]


@lru_cache(_RECENT)
def _read(url: str) -> StoredImage:
    content = upright(url_bytes(url), limits.in_force.image_megapixels)
    return StoredImage(hashlib.sha256(content).hexdigest(), content)


def _parts(messages: Sequence[Message]) -> list[Any]:
    return [part for each in messages if isinstance(content := each.get("content"), list) for part in content]


def _is_other_media(part: Any) -> bool:
    """vLLM would fetch it, and the trainer would never see it."""
    return isinstance(part, dict) and part_url(part) is None and not any(key in part for key in _TEXT_PARTS)


def _with_images(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    return [
        {**each, "content": [part if part_url(part) is None else change(part) for part in each["content"]]}
        if isinstance(each.get("content"), list)
        else each
        for each in messages
    ]
