"""Images for llama.cpp, which reads them with a projector: a second GGUF file, named mmproj."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xinf.errors import LaunchError
from xinf.model.llm.llama_cpp.vocabulary import GgufVocabulary
from xinf.model.llm.outside.child import Child
from xinf.model.llm.outside.vision import Illustrated, OutsideVision
from xinf.model.local import find_projector

FILLER = 0  # stands for each of an image's tokens, since llama.cpp gives them no ids


def choose_projector(model: Path, named: str | None) -> Path | None:
    """`named` is the launch's choice: a path, the name of a file beside the model, or "none"."""
    if named is None:
        return find_projector(model)
    if named in ("", "none"):
        return None
    if not (path := model.parent / named).is_file():
        raise LaunchError(f"multimodal_projector: there is no file {path}.")
    return path


class LlamaCppVision(OutsideVision):
    """The template is given llama.cpp's marker as text, and the projector knows what it becomes."""

    def __init__(self, child: Child, vocabulary: GgufVocabulary, marker: str) -> None:
        super().__init__(child, None, marker)
        self._vocabulary = vocabulary
        self._added = list(vocabulary.encode("", add_special_tokens=True))
        self._num_around = self._count("")

    def expand(self, prompt: Illustrated) -> Sequence[int]:
        first, *others = self._without_start(prompt.text).split(self.placeholder)
        tokens = [*self._added, *self._vocabulary.encode(first, add_special_tokens=False)]
        for url, text in zip(prompt.urls, others, strict=True):
            count = self._count([{"type": "image_url", "image_url": {"url": url}}])
            tokens += [FILLER] * (count - self._num_around)
            tokens += self._vocabulary.encode(text, add_special_tokens=False)
        return tokens

    def as_json(self, prompt: Illustrated) -> dict[str, Any]:
        return {"prompt_string": self._without_start(prompt.text), "multimodal_data": prompt.files}

    def _count(self, content: str | list[dict[str, Any]]) -> int:
        """Only in a chat can it count an image's tokens without running them."""
        body = {"messages": [{"role": "user", "content": content}]}
        count: int = self._child.call("/v1/chat/completions/input_tokens", body)["input_tokens"]
        return count

    def _without_start(self, text: str) -> str:
        """llama.cpp puts a BOS before a text, where the template has written one already."""
        return text.removeprefix(self.spell(self._added))

    def spell(self, token_ids: Sequence[int]) -> str:
        pieces = self._vocabulary.pieces()
        return b"".join(pieces[token_id] for token_id in token_ids).decode(errors="replace")
