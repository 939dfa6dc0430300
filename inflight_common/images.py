"""Images in messages. They travel as data URLs, and no URL of any other kind is ever opened or passed on."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run programs
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_ORIENTATION = 0x0112  # in EXIF


class ImageError(ValueError):
    """An image can't be used. The message is a sentence without its full stop."""


def image(source: Any) -> dict[str, Any]:
    """A part of a message's content: from a file's path, its bytes, a PIL image, or a cell of a data set."""
    return {"type": "image_url", "image_url": {"url": data_url(image_bytes(source))}}


def image_bytes(source: Any, folder: Path = Path()) -> bytes:
    """A relative path starts from `folder`."""
    if isinstance(source, Mapping):  # as Hugging Face's data sets store one
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes):
        return source
    if hasattr(source, "getbands"):
        return _png(_as_rgb(source))
    if isinstance(source, str) and re.match(r"data:|\w{2,}://", source):
        return url_bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ImageError(f"{source!r:.60} is no image. Give a file's path, its bytes or a PIL image")
    path = folder / Path(source).expanduser()
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ImageError(f"can't read the image {str(path)!r:.200}: {getattr(error, 'strerror', error)}") from None


def part_url(part: object) -> str | None:
    """None unless it is an image."""
    if not (isinstance(part, dict) and part.get("type") == "image_url"):
        return None
    source = part.get("image_url")
    return str(source.get("url") if isinstance(source, dict) else source)


def data_url(content: bytes) -> str:
    """Readers go by the bytes, whatever type it names."""
    kind = "jpeg" if content.startswith(b"\xff\xd8") else "png"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def url_bytes(url: str) -> bytes:
    if not (head := _DATA_URL.match(url)):
        raise ImageError(f"the image {url!r:.60} is no data URL, and nothing is fetched. Send its bytes, in base64")
    try:
        return base64.b64decode(url[head.end() :])
    except ValueError:
        raise ImageError("an image's data URL is not valid base64. Encode the file again") from None


@contextmanager
def opened(content: bytes, megapixels: float) -> Iterator[Any]:
    """As a PIL image, of which only the header has been read."""
    from PIL import Image, UnidentifiedImageError  # most workers never need it

    too_large = f"larger than limits.image_megapixels = {megapixels:g}. Shrink it, or raise that"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as found:
            if found.width * found.height > megapixels * 1e6:
                raise ImageError(f"an image of {found.width} by {found.height} pixels is {too_large}")
            yield found
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"an image is {too_large}") from None
    except UnidentifiedImageError:
        raise ImageError(f"an image is none of {', '.join(_FORMATS)}. Save it as one of those") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ImageError(f"an image is broken ({error}). Save it again") from None


def upright(content: bytes, megapixels: float) -> bytes:
    """As an upright PNG or JPEG in plain RGB, which servers and the trainer all read alike."""
    with opened(content, megapixels) as found:
        found.load()
        is_plain = found.mode == "RGB" and not found.has_transparency_data and found.format in ("PNG", "JPEG")
        return content if is_plain and found.getexif().get(_ORIENTATION, 1) == 1 else _png(_as_rgb(found))


def _as_rgb(source: Any) -> Any:
    from PIL import Image, ImageOps

    turned = ImageOps.exif_transpose(source)
    if turned.mode.startswith("I;16"):  # converting would clip it to white
        turned = turned.convert("I").point(lambda value: value / 256)
    return Image.alpha_composite(Image.new("RGBA", turned.size, "white"), turned.convert("RGBA")).convert("RGB")


def _png(source: Any) -> bytes:
    source.save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()
