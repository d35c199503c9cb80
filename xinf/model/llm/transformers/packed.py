"""The packed runner: a step's tokens go through the model as one row, with KV in pages.

A sequence joins or leaves the batch by its page table alone. No KV is copied.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache

from xinf.engine.step import Chunk, Step
from xinf.model.llm.transformers import device as devices
from xinf.model.llm.transformers.hooks import after
from xinf.model.llm.transformers.kernels.paging import Forward, PackedBatch, Pages, Readout, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels, attend_gathered
from xinf.model.llm.transformers.row_edits import edited_rows
from xinf.model.llm.transformers.vision.rows import ImageRows

_ATTENTION = "xinf_paged"


class PackedRunner:
    def __init__(self, forward: Forward, pages: Mapping[int, Pages], device: torch.device) -> None:
        self._forward = forward
        self._pages = pages
        self._device = device

    def __call__(
        self,
        step: Step,
        pending: Tensor | None = None,
        incoming: Tensor | None = None,
        reads_all: bool = False,
    ) -> Readout:
        """The arguments after the first are as in `PackedBatch`."""
        for source, target in step.copies:
            for pages in self._pages.values():
                pages.keys[target], pages.values[target] = pages.keys[source], pages.values[source]
        if not step.chunks:
            return Readout(torch.empty(0, device=self._device))
        incoming = None if incoming is None else incoming.to(self._device)
        with devices.current(self._device):
            return self._forward(
                PackedBatch(step.chunks, self._device, incoming, reads_all, pending)
            )


class PagedModel:
    """A stock model whose cache and attention are ours. A dry run finds the shapes of its KV."""

    def __init__(self, model: Any, kernels: Kernels, windows: list[int | None]) -> None:
        self.pages: dict[int, Pages] = {}
        self._model = model
        self._kernels = kernels
        # Some models leave their window to the mask, and with our attention no mask is built.
        self._windows = windows
        self._dry_run = _DryRun(PackedBatch([Chunk(0, (0,), 0, (0,), True)], model.device))
        self._run(self._dry_run)
        if not self._dry_run.samples or not self._dry_run.num_attends:
            raise ValueError("it does not use transformers' attention interface")

    @property
    def bytes_per_token(self) -> int:
        return sum(x.nbytes for sample in self._dry_run.samples.values() for x in sample)

    def allocate(self, num_pages: int) -> None:
        self.pages = {
            layer: self._kernels.allocate(num_pages, *sample)
            for layer, sample in self._dry_run.samples.items()
        }

    def __call__(self, batch: PackedBatch) -> Readout:
        return self._run(_PagedCache(batch, self._kernels, self.pages, self._dry_run.expanded))

    def _run(self, cache: "_StepCache") -> Readout:
        images = ImageRows(cache.batch.chunks, cache.batch.device)
        decoded: list[Any] = []
        with (
            _paged_attention(self._model),
            images.given_to(self._model),
            edited_rows(self._model, cache.batch),
            after(self._model.get_decoder(), lambda _, output: decoded.append(output)),
        ):
            logits: Tensor = self._model(
                input_ids=cache.batch.tokens[None],
                position_ids=images.positions(cache.batch.positions[None]),
                logits_to_keep=cache.batch.logit_rows,
                cache=cache,
                use_cache=True,
                step_cache=cache,
                layer_windows=self._windows,
                tokens_ahead=images.ahead(),
            ).logits
        is_read = cache.batch.reads_all or any(chunk.read for chunk in cache.batch.chunks)
        return Readout(logits[0], decoded[0][0][0, cache.batch.logit_rows] if is_read else None)


class _StepCache(Cache):
    """What stock layers see of one step. Their tensors are [1, heads, tokens, width]."""

    def __init__(self, batch: PackedBatch) -> None:
        super().__init__(layers=[])
        self.batch = batch
        # Attention finds its layer by the keys that `update` handed out. A layer that borrows
        # another's KV is given the same tensor, and never calls `update`.
        self._handed_out: dict[int, Tensor] = {}

    def layer_of(self, keys: Tensor) -> int | None:
        """None if the model has turned what `update` returned into something else."""
        return next((i for i, x in reversed(self._handed_out.items()) if x is keys), None)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        queries, keys, values = map(_by_token, (queries, keys, values))
        return attend_gathered(queries, keys, values, self.batch, scoring)


class _DryRun(_StepCache):
    def __init__(self, batch: PackedBatch) -> None:
        super().__init__(batch)
        self.samples: dict[int, tuple[Tensor, Tensor]] = {}
        self.expanded: set[int] = set()  # layers that cache latents, and attend to their expansion
        self.num_attends = 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx in self.samples:
            raise ValueError(f"layer {layer_idx} writes to the cache twice")
        self.samples[layer_idx] = _by_token(key_states), _by_token(value_states)
        self._handed_out[layer_idx] = key_states
        return key_states, value_states

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        self.num_attends += 1
        if self.layer_of(keys) is None:
            self.expanded.add(next(reversed(self.samples)))
        return super().attend(queries, keys, values, scoring)


class _PagedCache(_StepCache):
    def __init__(
        self, batch: PackedBatch, kernels: Kernels, pages: dict[int, Pages], expanded: set[int]
    ) -> None:
        super().__init__(batch)
        self._kernels = kernels
        self._pages = pages
        self._expanded = expanded

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        pages = self._pages[layer_idx]
        self._kernels.store(pages, _by_token(key_states), _by_token(value_states), self.batch)
        if layer_idx in self._expanded:
            slots = self.batch.context_slots
            return _by_head(pages.keys[slots]), _by_head(pages.values[slots])
        self._handed_out[layer_idx] = key_states
        return key_states, value_states

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        layer = self.layer_of(keys)
        if layer is None:
            return super().attend(queries, keys, values, scoring)
        return self._kernels.attend(_by_token(queries), self._pages[layer], self.batch, scoring)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    step_cache: _StepCache,
    layer_windows: list[int | None],
    tokens_ahead: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise ValueError("it builds an attention mask of its own")
    is_told = "sliding_window" in others
    window = others["sliding_window"] if is_told else layer_windows[module.layer_idx]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    ahead = None if tokens_ahead is None else tokens_ahead[1 if window else 0]
    scoring = Scoring(scale, window, softcap, s_aux, ahead)
    return step_cache.attend(query, key, value, scoring)[None], None


AttentionInterface.register(_ATTENTION, _attention)


@contextmanager
def _paged_attention(model: Any) -> Iterator[None]:
    """Only for the call, so that the same model can serve as the stock one to check against."""
    config = model.config.get_text_config(decoder=True)
    stock, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = stock


def _by_token(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1)


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]
