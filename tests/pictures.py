"""Images for tests, drawn here."""

import base64
import io

from PIL import Image, ImageDraw

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def disc(colour, size=(256, 192)):
    picture = Image.new("RGB", size, "white")
    centre = (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(picture).circle(centre, min(size) * 0.4, fill=colour)
    return picture


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def in_base64(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def data_url(file):
    return f"data:image/png;base64,{in_base64(file)}"


def asking(*parts, detail="low"):
    """OpenAI's messages, from texts and from images or their files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), "detail": detail}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]
