"""From a rendered chat and its images to tokens and spans."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xinf.engine.options import MAX_IMAGE_BYTES
from xinf.engine.vision import Detail, ImageSpan
from xinf.errors import InvalidRequestError
from xinf.model.llm.transformers.vision.encoder import Encoder
from xinf.model.llm.transformers.vision.image import Image, ImageStore
from xinf.model.llm.transformers.vision.processor import Processor

if TYPE_CHECKING:  # a host that serves only text need not have it
    import PIL.Image

_FEWER = 'Send fewer or smaller images, or ask for "detail": "low".'


class StockVision:
    """Each image is processed alone, so that it can be kept and used in any other prompt."""

    def __init__(
        self,
        processor: Processor,
        encoder: Encoder,
        context_length: int,
        default_detail: Detail = "high",
        *,
        takes_several: bool = True,
    ) -> None:
        self.chat_template = processor.chat_template
        self.placeholder = processor.placeholder
        self._processor = processor
        self._encoder = encoder
        self._context_length = context_length
        self._default_detail = default_detail
        self._takes_several = takes_several
        self._store = ImageStore(MAX_IMAGE_BYTES)
        # For the store, and for the processor, whose calls change its tokenizer's padding.
        self._lock = threading.Lock()

    def tokenize(
        self, text: str, images: Sequence[tuple[PIL.Image.Image, Detail]]
    ) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        first, *others = text.split(self.placeholder)
        if len(others) != len(images):
            raise _refusal(
                f"The messages have {len(images)} images, but their prompt has {len(others)} of "
                f"{self.placeholder}, which marks an image's place. Keep it out of the text, and "
                "send images only in messages whose images the model's template shows."
            )
        if len(images) > 1 and not self._takes_several:
            raise _refusal(
                f"The messages have {len(images)} images, but this model's processor treats "
                "several unlike one, and this engine cannot follow it. Send one."
            )
        found: list[tuple[bytes, Image]] = []
        for pixels, detail in images:
            is_low = (self._default_detail if detail == "auto" else detail) == "low"
            digest = _digest(pixels, is_low)
            with self._lock:
                known = self._store.find(digest)
                found.append((digest, known or self._process(pixels, is_low, 1 + len(found))))
                self._check_size(found)
                if known is None:
                    self._store.add(*found[-1])
        spelled = (image.text + after for (_, image), after in zip(found, others, strict=True))
        with self._lock:
            tokens = self._processor.tokenize(first + "".join(spelled))
        return tokens, self._locate(tokens, found)

    def _process(self, pixels: PIL.Image.Image, is_low: bool, number: int) -> Image:
        try:
            inputs, [text] = self._processor.process(self._processor.frame, [pixels], is_low=is_low)
            return Image(self._encoder, inputs, text)
        except Exception as error:
            raise _refusal(
                f"The model's processor refused image {number}, of {pixels.width} by "
                f"{pixels.height} pixels: {error}"
            ) from error

    def _check_size(self, found: list[tuple[bytes, Image]]) -> None:
        if (length := sum(len(image.tokens) for _, image in found)) >= self._context_length:
            raise InvalidRequestError(
                f"The images take {length} tokens or more, but the model's context holds "
                f"{self._context_length}. {_FEWER}",
                param="messages",
                code="context_length_exceeded",
            )
        if sum(image.nbytes for image in dict(found).values()) > self._store.max_bytes:
            raise _refusal(
                f"Once processed, the images take over {self._store.max_bytes >> 20} MiB. {_FEWER}"
            )

    def _locate(
        self, tokens: tuple[int, ...], found: list[tuple[bytes, Image]]
    ) -> tuple[ImageSpan, ...]:
        patch = self._encoder.patch_token
        if tokens.count(patch) != sum(image.tokens.count(patch) for _, image in found):
            raise _refusal("The messages' text has the token that this model keeps for images.")
        spans, end = [], 0
        for digest, image in found:
            start = tokens.index(patch, end)
            end = start + len(image.tokens)
            spans.append(ImageSpan(start, end, digest, image))
        return tuple(spans)


def _digest(pixels: PIL.Image.Image, is_low: bool) -> bytes:
    digest = hashlib.sha256(f"{pixels.mode} {pixels.size} {is_low} ".encode())
    digest.update(pixels.tobytes())
    return digest.digest()


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="messages")
