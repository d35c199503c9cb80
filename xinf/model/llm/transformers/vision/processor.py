"""The model's own processor, used on one image at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import transformers
from torch import Tensor
from transformers.processing_utils import MODALITY_TO_BASE_CLASS_MAPPING

from xinf.errors import LaunchError

if TYPE_CHECKING:  # a host that serves only text need not have it
    import PIL.Image

Inputs = dict[str, Any]
"""What a processor gives a model: `input_ids`, pixels and whatever describes them."""

_LOW_DETAIL_SIDE = 512  # pixels, as in OpenAI's API
# The names under which processors cut an image into tiles, each of which costs an encoding.
_TILINGS = {"do_image_splitting", "crop_to_patches", "do_pan_and_scan", "slice_mode"}


class Processor:
    def __init__(self, folder: Path, options: Mapping[str, Any], trust_remote_code: bool) -> None:
        self._stock = load_without_video(folder, trust_remote_code)
        if not all(getattr(self._stock, name, None) for name in ("image_processor", "image_token")):
            raise ValueError("it has no processor that puts images into a prompt")
        self.placeholder = str(self._stock.image_token)
        templates = self._stock.chat_template
        self.chat_template: str | None = (
            templates.get("default") if isinstance(templates, dict) else templates
        )
        self.frame = self._frame()

        known = self._stock.image_processor.valid_kwargs.__annotations__.keys()
        if unknown := sorted(options.keys() - known):
            raise LaunchError(
                f"mm_processor_kwargs: this model's image processor has no {unknown[0]!r:.80}. "
                f"Choose from {', '.join(sorted(known))}."
            )
        self._high = dict(options)
        self._low = self._high | dict.fromkeys(known & _TILINGS, False)
        if options:
            try:
                self.process(self.frame, [_blank()], is_low=False)
            except Exception as error:
                raise LaunchError(f"mm_processor_kwargs: {error}") from error

    def process(
        self, text: str, images: Sequence[PIL.Image.Image], *, is_low: bool
    ) -> tuple[Inputs, list[str]]:
        """The model's inputs, and the text that took the place of each placeholder."""
        processed = self._stock(
            text=[text],
            images=[[_shrunk(image) if is_low else image for image in images]],
            images_kwargs=dict(self._low if is_low else self._high),  # some pop from it
            add_special_tokens=False,
            return_tensors="pt",
            return_text_replacement_offsets=True,
        )
        inputs = dict(processed)
        if "text_replacement_offsets" not in inputs:
            raise ValueError("the processor does not say which tokens stand for an image")
        [replaced] = inputs.pop("text_replacement_offsets")
        return inputs, [each["replacement"] for each in replaced]

    def tokenize(self, text: str) -> tuple[int, ...]:
        return tuple(self._stock.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _frame(self) -> str:
        """A short prompt for one image. Some models find an image by the tokens around it."""
        if self.chat_template:
            parts = [{"type": "image"}, {"type": "text", "text": "a"}]
            text: str = self._stock.tokenizer.apply_chat_template(
                [{"role": "user", "content": parts}],
                chat_template=self.chat_template,
                tokenize=False,
            )
            if text.count(self.placeholder) == 1:
                return text
        return f"a {self.placeholder} a"


class _NoVideo(transformers.ImageProcessingMixin):
    def __getattr__(self, name: str) -> None:
        """Some processors read its settings as they are built."""
        if name.startswith("_"):
            raise AttributeError(name)


def load_without_video(folder: Path, trust_remote_code: bool = False) -> Any:
    """Many processors insist on a part for video, which needs torchvision and is never called."""
    auto_class: Any = transformers.AutoProcessor
    stand_in: Any = _NoVideo
    with patch.dict(MODALITY_TO_BASE_CLASS_MAPPING, video_processor="ImageProcessingMixin"):
        return auto_class.from_pretrained(
            folder, trust_remote_code=trust_remote_code, video_processor=stand_in()
        )


def moved(inputs: Inputs, model: Any) -> Inputs:
    def move(value: Tensor) -> Tensor:
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    return {name: move(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def _blank() -> PIL.Image.Image:
    import PIL.Image

    return PIL.Image.new("RGB", (96, 64))


def _shrunk(image: PIL.Image.Image) -> PIL.Image.Image:
    scale = _LOW_DETAIL_SIDE / max(image.size)
    if scale >= 1:
        return image
    width, height = (max(round(side * scale), 1) for side in image.size)
    from PIL.Image import Resampling

    return image.resize((width, height), Resampling.BICUBIC, reducing_gap=3)
