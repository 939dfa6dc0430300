"""Small copies of a group's first images. They are drawn anew, so the page holds no byte that an environment chose."""

import io

from contracts.limits import MOST_MEGAPIXELS
from inflight_common.images import ImageError, data_url, opened, part_url, url_bytes

MAX_IMAGES = 8  # of a group
_SIDE = 192


class Thumbnails:
    def __init__(self) -> None:
        self.urls: list[str] = []
        self._places: dict[str, int] = {}

    def of(self, content: object) -> list[int]:
        """The places in `urls` of a message's images."""
        sources = [url for part in (content if isinstance(content, list) else []) if (url := part_url(part))]
        for source in sources:
            if source not in self._places and len(self.urls) < MAX_IMAGES and (small := _shrunk(source)):
                self._places[source] = len(self.urls)
                self.urls.append(small)
        return [self._places[source] for source in sources if source in self._places]


def _shrunk(url: str) -> str | None:
    try:
        with opened(url_bytes(url), MOST_MEGAPIXELS) as image:
            image.thumbnail((_SIDE, _SIDE))
            image.convert("RGB").save(saved := io.BytesIO(), "JPEG")
    except ImageError:  # the message's text says so
        return None
    return data_url(saved.getvalue())
