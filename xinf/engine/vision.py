"""Images as the engine sees them: stretches of a prompt that their tokens alone do not identify."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, cast

if TYPE_CHECKING:
    from PIL.Image import Image

Detail = Literal["auto", "low", "high"]


class Encodable(Protocol):
    """An image in the form that a runner reads, which it has only once it is encoded."""

    @property
    def is_encoded(self) -> bool: ...

    @property
    def blocks(self) -> Sequence[range]:
        """Once encoded: the stretches of its tokens that see each other, and so share a step."""

    def encode(self) -> None:
        """Slow the first time. Only one thread calls it."""


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """The tokens of a prompt, from `start` up to `end`, that stand for one image."""

    start: int
    end: int
    digest: bytes  # of all that the model will see of it
    payload: object = field(default=None, compare=False, repr=False)  # for whatever runs the model

    @property
    def image(self) -> Encodable:
        """The payload, as the built-in engine has it."""
        return cast(Encodable, self.payload)


class Vision(Protocol):
    """Puts images into prompts, as the model's own processor does."""

    @property
    def chat_template(self) -> str | None:
        """The processor's, which a tokenizer may lack. It takes `{"type": "image"}` parts."""

    @property
    def placeholder(self) -> str:
        """The text that the template writes for each image."""

    def tokenize(
        self, text: str, images: Sequence[tuple["Image", Detail]]
    ) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        """A rendered chat's tokens and spans, given an RGB image for each of its placeholders.

        Slow, so for a spare thread. It raises `InvalidRequestError` or `OverloadedError`.
        """
