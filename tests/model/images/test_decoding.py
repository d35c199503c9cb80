import random
import struct
import textwrap
import zlib
from urllib.parse import quote

import pytest
from PIL import Image as Pillow
from PIL import ImageOps

from tests.pictures import data_url, disc, in_base64, saved
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Image
from xinf.model.llm.images.decoding import MAX_FILE_BYTES, decode

RED, WHITE = (255, 0, 0), (255, 255, 255)


def read(source):
    [pixels] = decode([Image(source, "here")])
    assert (pixels.mode, pixels.info) == ("RGB", {})
    return pixels


def png_that_claims(width, height):
    """It has one pixel's data, so decoding it would give another error."""
    file = saved(Pillow.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_common_format_is_read_whatever_its_url_calls_it(format):
    pixels = read(data_url(saved(disc("red"), format)))
    assert pixels.getpixel((128, 96)) == pytest.approx(RED, abs=4)


def test_base64_may_be_wrapped_quoted_or_unpadded():
    digits = in_base64(saved(disc("red")) + b"\xff" * 4)
    for spelling in ("\r\n".join(textwrap.wrap(digits)), quote(digits), digits.rstrip("=")):
        assert read(f"DATA:image/png;BASE64,{spelling}").tobytes() == disc("red").tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_exif_says(tmp_path, format, orientation):
    exif = Pillow.Exif()
    exif[0x0112] = orientation
    noise = Pillow.frombytes("RGB", (6, 4), random.Random(0).randbytes(72))
    (path := tmp_path / "photo").write_bytes(saved(noise, format, exif=exif))
    with Pillow.open(path) as file:
        expected = ImageOps.exif_transpose(file)
    pixels = read(path.read_bytes())
    assert pixels.size == ((4, 6) if orientation > 4 else (6, 4))
    assert pixels.tobytes() == expected.tobytes()
    assert not pixels.getexif()


def test_broken_exif_does_not_cost_the_image():
    assert read(saved(disc("red"), exif=b"Exif\0\0nonsense")).size == (256, 192)


def _palette():
    picture = Pillow.new("P", (2, 2), 1)
    picture.putpalette([0, 0, 0, *RED])
    return picture


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Pillow.new("RGBA", (2, 2), (0, 0, 0, 0))), WHITE),
        (saved(Pillow.new("RGBA", (2, 2), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Pillow.new("LA", (2, 2), (0, 0))), WHITE),
        (saved(Pillow.new("RGB", (2, 2)), transparency=(0, 0, 0)), WHITE),
        (saved(_palette()), RED),
        (saved(_palette(), transparency=1), WHITE),
        (saved(Pillow.new("1", (2, 2), 1)), WHITE),
        (saved(Pillow.new("CMYK", (2, 2), (0, 255, 255, 0)), "JPEG"), RED),
        (saved(Pillow.new("I;16", (2, 2), 0x8080)), (128, 128, 128)),
        (saved(_palette(), "GIF", save_all=True, append_images=[disc("blue", (2, 2))]), RED),
    ],
    ids=range(10),
)
def test_every_mode_becomes_what_it_looks_like_on_a_white_page(file, colour):
    assert read(file).getpixel((0, 0)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("data:image/svg+xml,<svg/>", "should start like data:image/png;base64,"),
        ("data:image/png;base64,é*", "not valid base64"),
        ("data:image/png;base64,", "not a JPEG, PNG"),
        (saved(disc("red"), "TIFF"), "not a JPEG, PNG"),
        (saved(disc("red"), "EPS"), "not a JPEG, PNG"),
        (saved(disc("red"))[:300], "PNG file is damaged"),
        (saved(disc("red"), "JPEG")[:1500], "JPEG file is damaged"),
        (saved(disc("red"), "JPEG", progressive=True) + b"\xff\xda" * 500, "500 scans"),
        (png_that_claims(8193, 8192), "8193 by 8192, and may have 67108864 pixels"),
        (png_that_claims(10_000, 10_000), "may have 67108864 pixels"),
        (png_that_claims(2**30, 2**30), "may have 67108864 pixels"),
        (png_that_claims(201, 1), "200 times the other"),
        (bytes(MAX_FILE_BYTES + 1), f"the limit is {MAX_FILE_BYTES}"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_by_its_field(source, problem):
    with pytest.raises(InvalidRequestError, match=f"^here: .*{problem}") as refusal:
        read(source)
    assert (refusal.value.param, refusal.value.code) == ("here", "invalid_image")


def test_the_pixels_of_all_images_are_counted_before_any_is_decoded():
    with pytest.raises(InvalidRequestError, match=r"^2: .* a request may have 134217728"):
        decode([Image(png_that_claims(8192, 8192), str(n)) for n in range(3)])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_damage_anywhere_gives_an_image_or_a_refusal(format):
    file, chance, refusals = saved(disc("red", (16, 16)), format), random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(file[: chance.choice([len(file), chance.randrange(1, len(file))])])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            read(bytes(damaged))
        except InvalidRequestError:
            refusals += 1
    assert 0 < refusals < 100
