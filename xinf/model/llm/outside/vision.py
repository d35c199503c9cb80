"""Images for an outside engine. It gets the rendered prompt as text, and PNG files made here."""

import base64
import hashlib
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx2

from xinf.engine.request import Request
from xinf.engine.vision import Detail, ImageSpan
from xinf.errors import InvalidRequestError, UnavailableError
from xinf.model.llm.outside.child import Child
from xinf.model.llm.outside.events import message_in
from xinf.model.llm.spelling import Spelling
from xinf.model.llm.stock_vocabulary import StockVocabulary

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_SIDE = {"low": 512, "auto": 4096, "high": 4096}
_USUAL_PLACEHOLDER = "<image>"  # of the models whose templates take only text
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "processor_config.json")


@dataclass(frozen=True, slots=True)
class Illustrated:
    """A prompt with images. No engine takes the ids of one back, so it is sent as text."""

    text: str  # with a placeholder for each image
    files: tuple[str, ...]  # in base64

    @property
    def urls(self) -> list[str]:
        return [f"data:image/png;base64,{file}" for file in self.files]


class OutsideVision(ABC):
    """The child makes the tokens, so that usage and the context's limit are by its own count."""

    def __init__(self, child: Child, chat_template: str | None, placeholder: str) -> None:
        self.chat_template = chat_template
        self.placeholder = placeholder
        self._child = child

    @abstractmethod
    def expand(self, prompt: Illustrated) -> Sequence[int]:
        """The tokens that the child makes of it. It blocks."""

    @abstractmethod
    def spell(self, token_ids: Sequence[int]) -> str:
        """The text of generated tokens, special ones included."""

    def tokenize(
        self, text: str, images: Sequence[tuple["Image", Detail]]
    ) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        """One span covers the whole prompt: where each image lies is the child's affair."""
        if (count := text.count(self.placeholder)) != len(images):
            raise InvalidRequestError(
                f"The chat template has a place for {count} of these {len(images)} images.",
                param="messages",
            )
        prompt = Illustrated(text, tuple(_as_png(*image) for image in images))
        with _explained(self._child.name):
            tokens = tuple(self.expand(prompt))
        digest = hashlib.sha256("\n".join(prompt.files).encode()).digest()
        return tokens, (ImageSpan(0, len(tokens), digest, prompt),)

    def prompt_of(self, request: Request) -> Illustrated:
        """A request that goes on from an earlier call has that call's tokens behind the span."""
        [span] = request.images
        assert isinstance(span.payload, Illustrated)
        written = self.spell(rest) if (rest := request.prompt[span.end :]) else ""
        return Illustrated(span.payload.text + written, span.payload.files)


def _as_png(image: "Image", detail: Detail) -> str:
    if max(image.size) > (side := _LONGEST_SIDE[detail]):
        image = image.copy()
        image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getbuffer()).decode()


@contextmanager
def _explained(engine: str) -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPStatusError as error:
        said = message_in(error.response.text)
        code = "context_length_exceeded" if "context length" in said else None
        message = f"{engine} refused this chat's images: {said}"
        raise InvalidRequestError(message, param="messages", code=code) from None
    except httpx2.TransportError as error:
        raise UnavailableError(f"{engine} did not answer. The model is restarting.") from error


class StockVision(OutsideVision):
    """Of a model in transformers' format."""

    def __init__(self, child: Child, folder: Path, trust_remote_code: bool) -> None:
        super().__init__(child, *read_template(folder))
        vocabulary = StockVocabulary(folder, trust_remote_code)
        self._spelling = Spelling(vocabulary, vocab_size=0)  # only its pieces need the size

    def spell(self, token_ids: Sequence[int]) -> str:
        return self._spelling.text(token_ids)


def read_template(folder: Path) -> tuple[str | None, str]:
    """A vision model's chat template, and what it writes for an image."""
    for path in (folder / name for name in (*_TEMPLATE_FILES, "tokenizer_config.json")):
        if path.exists():
            text = path.read_text(encoding="utf-8")
            template = text if path.suffix == ".jinja" else json.loads(text).get("chat_template")
            if isinstance(template, str):
                return template, _placeholder_in(template)
    return None, _USUAL_PLACEHOLDER


def _placeholder_in(template: str) -> str:
    """It is what an image adds to a chat."""
    from transformers.utils.chat_template_utils import render_jinja_template

    word, image = {"type": "text", "text": "Word"}, {"type": "image"}
    chats: Any = [[{"role": "user", "content": [word, *more, word]}] for more in ([], [image])]
    with suppress(Exception):  # one that takes only text fails, or prints the list
        rendered: Any = render_jinja_template(chats, chat_template=template)
        [plain, shown], _ = rendered
        start = next(at for at, char in enumerate(plain) if shown[at] != char)
        added: str = shown[start : start + len(shown) - len(plain)].strip()
        if added and "'type'" not in shown:
            return added
    return _USUAL_PLACEHOLDER
