import io

import pytest
from PIL import Image

from inflight_common.images import ImageError, image, image_bytes, part_url, upright, url_bytes
from testkit.envs.pictures import noise

pytestmark = pytest.mark.quick


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(content):
    return Image.open(io.BytesIO(upright(content, 1)))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_plain_image_keeps_its_bytes(kind):
    assert upright(saved(noise(0), kind), 1) == saved(noise(0), kind)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
        ("I;16", 0x4000, "PNG", (64, 64, 64)),
        ("CMYK", (0, 255, 255, 0), "TIFF", (255, 0, 0)),
        ("RGB", (1, 2, 3), "BMP", (1, 2, 3)),
        ("L", 7, "GIF", (7, 7, 7)),
    ],
)
def test_any_other_becomes_rgb_on_white(mode, colour, kind, expected):
    found = read(saved(Image.new(mode, (3, 2), colour), kind))
    assert (found.format, found.mode, found.getpixel((0, 0))) == ("PNG", "RGB", expected)


def test_a_photo_is_turned_upright_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    once = upright(saved(noise(0), exif=exif), 1)
    assert read(once).tobytes() == noise(0).rotate(-90, expand=True).tobytes()
    assert upright(once, 1) == once


def test_every_source_gives_the_same_part(tmp_path):
    content = saved(noise(0))
    (path := tmp_path / "a.png").write_bytes(content)
    sources = [path, str(path), noise(0), {"bytes": content, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
    assert [url_bytes(part_url(image(each))) for each in sources] == [content] * 5


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("http://127.0.0.1:9/a.png", "nothing is fetched"),
        ("file:///a.png", "nothing is fetched"),
        ("data:image/png;base64,a", "not valid base64"),
        ("missing.png", "No such file"),
        (3, "is no image"),
        (b"", "none of PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "none of PNG"),
        pytest.param(saved(noise(0))[:-200], "broken", id="cut short"),
        pytest.param(saved(Image.new("1", (1001, 1000))), "1001 by 1000 .* limits.image_megapixels = 1", id="large"),
    ],
)
def test_a_bad_image_is_named(source, cause):
    with pytest.raises(ImageError, match=cause):
        upright(image_bytes(source), 1)
