"""From the files that a client sent to upright RGB pixels. Slow, so for a spare thread."""

import binascii
import io
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote_to_bytes

from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow

from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Image

MAX_IMAGES = 64  # of one request
MAX_FILE_BYTES = 20 * 2**20
MAX_PIXELS = 2**26  # of one image: a phone's 50 megapixels fit
MAX_TOTAL_PIXELS = 2**27
MAX_ASPECT_RATIO = 200  # beyond it, processors scale the short side to nothing

# Pillow has forty other readers. They are little tested, and one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_JPEG_SCAN, _MAX_JPEG_SCANS = b"\xff\xda", 500  # each takes a few bytes, and a pass over the image
_UPRIGHT = {  # by EXIF orientation
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}


def refusal(image: Image, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{image.param}: {problem}", param=image.param, code="invalid_image")


def decode(images: Sequence[Image]) -> list[Pillow.Image]:
    """Every header is checked before the first pixel is decoded."""
    files, total = [], 0
    for image in images:
        files.append(file := _open(image))
        total += file.width * file.height
        if total > MAX_TOTAL_PIXELS:
            raise refusal(
                image,
                f"with this one the images have {total} pixels, and a request may have "
                f"{MAX_TOTAL_PIXELS}. Send fewer or smaller images.",
            )
    return [_pixels(image, file) for image, file in zip(images, files, strict=True)]


def _read(image: Image) -> bytes:
    """A data URL's media type is not read: clients guess it, and the file says what it is."""
    if isinstance(image.source, bytes):
        return image.source
    header, _, data = image.source.partition(",")
    if not header.lower().endswith(";base64"):
        raise refusal(image, "a data URL should start like data:image/png;base64, with the comma.")
    try:
        digits = unquote_to_bytes(data).translate(None, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError as error:
        raise refusal(image, f"the data is not valid base64: {error}.") from None


def _open(image: Image) -> Pillow.Image:
    data = _read(image)
    if len(data) > MAX_FILE_BYTES:
        raise refusal(image, f"the file has {len(data)} bytes, and the limit is {MAX_FILE_BYTES}.")
    too_large = f"may have {MAX_PIXELS} pixels. Scale it down."
    try:
        file = Pillow.open(io.BytesIO(data), formats=_FORMATS)
    except (Pillow.DecompressionBombError, Pillow.DecompressionBombWarning):
        raise refusal(image, f"an image {too_large}") from None
    except UnidentifiedImageError:
        raise refusal(image, "this is not a JPEG, PNG, WebP, GIF or BMP image.") from None
    except Exception as error:  # noqa: BLE001 - readers raise whatever a damaged file leads them to
        raise refusal(image, f"the file is damaged: {error}.") from None
    size = f"the image is {file.width} by {file.height}"
    if file.width * file.height > MAX_PIXELS:
        raise refusal(image, f"{size}, and {too_large}")
    if max(file.size) > MAX_ASPECT_RATIO * min(file.size):
        raise refusal(image, f"{size}, and one side may be {MAX_ASPECT_RATIO} times the other.")
    if file.info.get("progressive") and data.count(_JPEG_SCAN) > _MAX_JPEG_SCANS:
        raise refusal(image, f"a progressive JPEG may have {_MAX_JPEG_SCANS} scans.")
    return file


def _pixels(image: Image, file: Pillow.Image) -> Pillow.Image:
    """Of the first frame, if it has several."""
    try:
        file.load()
        pixels = _flattened(file)
    except Exception as error:  # noqa: BLE001 - as above
        raise refusal(image, f"the {file.format} file is damaged: {error}.") from None
    with suppress(Exception):  # viewers too show an image whose EXIF is broken
        if (turn := _UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            pixels = pixels.transpose(turn)
    pixels.info = {}  # or a processor would rotate it again
    file.close()
    return pixels


def _flattened(file: Pillow.Image) -> Pillow.Image:
    if file.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        return file.point(lambda value: value / 257).convert("L").convert("RGB")
    if not file.has_transparency_data:
        return file.convert("RGB")
    # Dropping the alpha channel would leave black text on black.
    page, layer = Pillow.new("RGB", file.size, "white"), file.convert("RGBA")
    page.paste(layer, mask=layer)
    return page
