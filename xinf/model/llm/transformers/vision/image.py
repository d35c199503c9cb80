"""One image on its way through the engine, and the bound on the memory of them all."""

from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakValueDictionary

from torch import Tensor

from xinf.errors import OverloadedError
from xinf.model.llm.transformers.vision.encoder import Encoder, Features
from xinf.model.llm.transformers.vision.processor import Inputs

_MAX_RECENT = 256


class Image:
    """Holds pixels until it is encoded, and features from then on."""

    def __init__(self, encoder: Encoder, inputs: Inputs, text: str) -> None:
        """`inputs` are those of a prompt with this image alone, in which it is spelled `text`."""
        prompt = inputs["input_ids"][0]
        patches = (prompt == encoder.patch_token).nonzero().flatten().tolist()
        if not patches:
            raise ValueError("it makes no tokens")
        self._span = slice(patches[0], patches[-1] + 1)
        self._encoder = encoder
        self._inputs = inputs
        self._features: Features | None = None
        self.text = text
        self.tokens: tuple[int, ...] = tuple(prompt[self._span].tolist())
        self.drift = encoder.drift(inputs, self._span)
        self.blocks: Sequence[range] = ()
        pixel_bytes = sum(x.nbytes for x in inputs.values() if isinstance(x, Tensor))
        self.nbytes: int = max(pixel_bytes, 4 * len(self.tokens) * encoder.width)

    @property
    def is_encoded(self) -> bool:
        return self._features is not None

    @property
    def features(self) -> Features:
        if self._features is None:
            raise RuntimeError("an image was scheduled before it was encoded")
        return self._features

    def encode(self) -> None:
        if self._features is None:
            features = self._encoder.encode(self._inputs, self._span)
            self.blocks, self.nbytes, self._inputs = features.blocks(), features.nbytes, {}
            self._features = features  # last, since the scheduler may be looking


class ImageStore:
    """The images that requests hold, and recent ones for as long as there is room."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._alive: WeakValueDictionary[bytes, Image] = WeakValueDictionary()
        self._recent: OrderedDict[bytes, Image] = OrderedDict()  # least recently used first

    def find(self, digest: bytes) -> Image | None:
        if image := self._alive.get(digest):
            self._remember(digest, image)
        return image

    def add(self, digest: bytes, image: Image) -> None:
        while sum(each.nbytes for each in self._alive.values()) + image.nbytes > self.max_bytes:
            if not self._recent:
                raise OverloadedError(
                    f"The model's queue is full: its images take up {self.max_bytes >> 20} MiB. "
                    "Try again shortly."
                )
            self._recent.popitem(last=False)
        self._alive[digest] = image
        self._remember(digest, image)

    def _remember(self, digest: bytes, image: Image) -> None:
        self._recent[digest] = image
        self._recent.move_to_end(digest)
        if len(self._recent) > _MAX_RECENT:
            self._recent.popitem(last=False)
