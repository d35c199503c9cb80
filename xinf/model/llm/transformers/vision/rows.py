"""Puts images into a forward pass, whose tokens the model has embedded as if they were text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from xinf.engine.step import Chunk
from xinf.model.llm.transformers.vision.encoder import Features
from xinf.model.llm.transformers.vision.image import Image


@dataclass(frozen=True)
class _Piece:
    """The part of one image that is in one chunk."""

    features: Features
    tokens: slice  # of the image
    rows: slice  # of the pass

    def by_patch(self) -> Any:
        is_patch = self.features.is_patch
        first, end = (int(is_patch[:n].sum()) for n in (self.tokens.start, self.tokens.stop))
        return tree_map_only(Tensor, lambda x: x[first:end], self.features.by_patch)


class ImageRows:
    """What images change in chunks laid end to end. Without images it changes nothing."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self._device = device
        self._pieces: list[_Piece] = []
        self._drifts: list[tuple[slice, Tensor]] = []
        self._num_rows = 0
        for chunk in chunks:
            for span in chunk.images:
                if span.start < chunk.end:
                    self._add(chunk, span.start, span.end, cast(Image, span.image))
            self._num_rows += len(chunk.tokens)

    def positions(self, counted: Tensor) -> Tensor:
        """[sequences, tokens], or [axes, sequences, tokens] once an image has moved them."""
        if not self._drifts:
            return counted
        total = torch.zeros(len(self._drifts[0][1]), self._num_rows, dtype=counted.dtype)
        for rows, drift in self._drifts:
            total[:, rows] += drift
        return counted + total.view(-1, *counted.shape).to(self._device)

    def ahead(self) -> Tensor | None:
        """[2, rows], as in `Features`. None if attention is causal."""
        if not any(piece.features.ahead[:, piece.tokens].any() for piece in self._pieces):
            return None
        ahead = torch.zeros(2, self._num_rows, dtype=torch.int64)
        for piece in self._pieces:
            ahead[:, piece.rows] = piece.features.ahead[:, piece.tokens]
        return ahead.to(self._device)

    def overwrite(self, name: str, rows: Tensor) -> None:
        """Write the images' part of one of the decoder's arguments into `rows`."""
        for piece in self._pieces:
            rows[piece.rows] = piece.features.by_token[name][piece.tokens].to(rows)

    @contextmanager
    def given_to(
        self, model: Any, mask: Callable[[dict[str, Any]], Any] | None = None
    ) -> Iterator[None]:
        """Edit the decoder's arguments. `mask` makes a new attention mask from them."""
        if not self._pieces:
            yield
            return

        def edit(_: Any, positional: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            masks = {"attention_mask": mask(arguments)} if mask else {}
            return positional, arguments | self.edits(arguments) | masks

        with model.get_decoder().register_forward_pre_hook(edit, with_kwargs=True):
            yield

    def edits(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of the decoder that images change."""

        def join(*parts: Any) -> Any:
            return torch.cat(parts).to(self._device) if isinstance(parts[0], Tensor) else parts[0]

        edits: dict[str, Any] = tree_map(join, *(piece.by_patch() for piece in self._pieces))
        shape = arguments["inputs_embeds"].shape[:2]
        for name, sample in self._pieces[0].features.by_token.items():
            if (given := arguments.get(name)) is None:
                rows = sample.new_zeros(self._num_rows, *sample.shape[1:], device=self._device)
            else:
                rows = given.flatten(0, 1).clone()
            self.overwrite(name, rows)
            edits[name] = rows.unflatten(0, shape)
        return edits

    def _add(self, chunk: Chunk, start: int, end: int, image: Image) -> None:
        def rows(first: int, stop: int) -> slice:
            offset = self._num_rows - chunk.start
            return slice(first + offset, stop + offset)

        first, stop = max(start, chunk.start), min(end, chunk.end)
        if first < stop:
            tokens = slice(first - start, stop - start)
            self._pieces.append(_Piece(image.features, tokens, rows(first, stop)))
        if image.drift is not None:
            columns = torch.arange(first - start, chunk.end - start).clamp(max=end - start)
            self._drifts.append((rows(first, chunk.end), image.drift[:, columns]))
