"""The padded runner: stock forward passes on stock caches, for models that cannot be packed.

A sequence fills a cache of its own. When it starts to decode, that cache is merged into the
batch's, which is reduced again when the sequence leaves. It reads no pages: they only count tokens.
"""

import inspect
from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from xinf.engine.adapter import Adapter
from xinf.engine.options import PAGE_SIZE
from xinf.engine.step import Chunk, Step
from xinf.engine.vision import ImageSpan
from xinf.model.llm.transformers.adapters.rows import adapted
from xinf.model.llm.transformers.family import Family
from xinf.model.llm.transformers.kernels.paging import Readout
from xinf.model.llm.transformers.kernels.reference import hidden_keys
from xinf.model.llm.transformers.vision.rows import ImageRows

MAX_PADDING_FACTOR = 2  # the batch holds at most this many slots for each token in it


@dataclass
class _Rows:
    """Sequences that share a cache, each padded on the left to the longest."""

    cache: Any
    lengths: dict[int, int]  # by sequence id, in the order of the cache's rows


@dataclass(frozen=True)
class _Prefill:
    """A prompt as it was just after being read, for the other requests that share it."""

    inputs: tuple[tuple[int, ...], tuple[ImageSpan, ...], Adapter | None]
    cache: Any
    logits: Tensor


class PaddedRunner:
    def __init__(self, model: Any, family: Family, *, batched: bool, chunked: bool) -> None:
        """Without `chunked`, a prompt's chunks are put off and then run in one pass."""
        self._model = model
        self._family = family
        self._batched = batched
        self._chunked = chunked
        self._restart_length = family.restart_length()
        self._parameters = inspect.signature(model.forward).parameters
        self._tokens: dict[int, list[int]] = {}
        self._latest: dict[int, Chunk] = {}
        self._alone: dict[int, _Rows] = {}
        self._batch = _Rows(None, {})
        self._scored_prompts: dict[int, tuple[int, ...]] = {}
        self._shared_prompts: dict[int, tuple[int, ...]] = {}  # until they have been read
        self._prefill: _Prefill | None = None  # one is enough: those who share it come in a row

    def __call__(self, step: Step, pending: Tensor | None = None) -> Readout:
        self._take_note(step)
        cached = (self._alone.keys() | self._batch.lengths.keys()) - self._shared_prompts.keys()
        decoding = [c for c in step.chunks if c.sequence_id in cached and len(c.tokens) == 1]
        self._regroup(_worth_batching(decoding) if self._batched else [])

        logits: dict[int, Tensor] = {}  # [the last tokens, vocabulary]
        if self._batch.lengths:
            logits.update(zip(self._batch.lengths, self._forward(self._batch), strict=True))
        for chunk in step.chunks:
            if chunk.sequence_id not in logits:
                run = self._run_shared if chunk.sequence_id in self._shared_prompts else self._run
                if (own := run(chunk)) is not None:
                    logits[chunk.sequence_id] = own
        wanted = [logits[chunk.sequence_id][-1:] for chunk in step.chunks if chunk.needs_logits]
        wanted += [self._scored_rows(chunk, logits) for chunk in step.chunks if chunk.num_scored]
        return Readout(torch.cat(wanted) if wanted else torch.empty(0, device=self._model.device))

    def _take_note(self, step: Step) -> None:
        for sequence_id in step.released:
            prompts = self._scored_prompts, self._shared_prompts
            for state in (self._tokens, self._latest, self._alone, *prompts):
                state.pop(sequence_id, None)
        for admission in step.admitted:
            if admission.prompt_logprobs is not None:
                self._scored_prompts[admission.sequence_id] = admission.prompt
            elif admission.shares_prompt and not admission.generated:
                self._shared_prompts[admission.sequence_id] = admission.prompt
        for chunk in step.chunks:
            self._tokens.setdefault(chunk.sequence_id, []).extend(chunk.tokens)
            self._latest[chunk.sequence_id] = chunk
        if not self._tokens:
            self._prefill = None

    def _regroup(self, members: list[int]) -> None:
        """Make the batch hold exactly these sequences."""
        if set(members) == set(self._batch.lengths):
            return
        batch, self._batch = self._batch, _Rows(None, {})
        for sequence_id in batch.lengths.keys() & self._tokens.keys() - set(members):
            self._alone[sequence_id] = self._reduce(batch, [sequence_id])
        staying = batch.lengths.keys() & members
        parts = [self._reduce(batch, staying)] if staying else []
        parts += [self._alone.pop(member) for member in members if member not in staying]
        if parts:
            self._batch = self._merge(parts)

    def _merge(self, parts: list[_Rows]) -> _Rows:
        if len(parts) == 1:
            return parts[0]
        lengths = {id_: length for part in parts for id_, length in part.lengths.items()}
        caches = [part.cache for part in parts]
        return _Rows(self._family.merge_caches(caches, max(lengths.values())), lengths)

    def _reduce(self, batch: _Rows, kept: Collection[int]) -> _Rows:
        if len(kept) == len(batch.lengths):
            return batch
        rows = [row for row, id_ in enumerate(batch.lengths) if id_ in kept]
        lengths = {id_: length for id_, length in batch.lengths.items() if id_ in kept}
        return _Rows(self._family.reduce_cache(batch.cache, rows, max(lengths.values())), lengths)

    def _run(self, chunk: Chunk) -> Tensor | None:
        """Run a chunk on its own cache. None if its tokens should wait for a later chunk."""
        id_, limit = chunk.sequence_id, self._restart_length
        if not (self._chunked or chunk.needs_logits):
            return None
        rows = self._alone.get(id_)
        if rows is None or (limit is not None and rows.lengths[id_] <= limit < chunk.end):
            rows = self._alone[id_] = _Rows(self._family.new_cache(), {id_: 0})
        return self._forward(rows, len(chunk.tokens) if chunk.num_scored else 1)[0]

    def _run_shared(self, chunk: Chunk) -> Tensor | None:
        """The first to have a prompt reads it, and the others copy its cache."""
        id_, prefill = chunk.sequence_id, self._prefill
        prompt = self._shared_prompts.pop(id_) if chunk.needs_logits else self._shared_prompts[id_]
        inputs = prompt, chunk.images, chunk.adapter
        if prefill is None or prefill.inputs != inputs:
            logits = self._run(chunk)
            if chunk.needs_logits and logits is not None:
                cache = deepcopy(self._alone[id_].cache)
                self._prefill = _Prefill(inputs, cache, logits.clone())
            return logits
        if not chunk.needs_logits:
            return None
        self._alone[id_] = _Rows(deepcopy(prefill.cache), {id_: len(prompt)})
        return prefill.logits

    def _scored_rows(self, chunk: Chunk, logits: dict[int, Tensor]) -> Tensor:
        if chunk.sequence_id in logits:
            return logits[chunk.sequence_id][: chunk.num_scored]
        # The chunk was put off. A pass for each chunk is slow, but all the logits might not fit.
        prompt = self._stretch(chunk.sequence_id, self._scored_prompts[chunk.sequence_id], 0)
        kept = torch.arange(chunk.start, chunk.start + chunk.num_scored, device=self._model.device)
        rows = self._call([prompt], None, kept)[0]
        return rows if "logits_to_keep" in self._parameters else rows[kept]

    def _forward(self, rows: _Rows, num_kept: int = 1) -> Tensor:
        """Run the tokens that the cache lacks, as many for each row. [rows, kept, vocabulary]."""
        new = [self._stretch(id_, self._tokens[id_][n:], n) for id_, n in rows.lengths.items()]
        rows.lengths = {stretch.sequence_id: stretch.end for stretch in new}
        return self._call(new, rows.cache, num_kept)[:, -num_kept:]

    def _stretch(self, sequence_id: int, tokens: Sequence[int], start: int) -> Chunk:
        return replace(self._latest[sequence_id], tokens=tuple(tokens), start=start)

    def _call(self, rows: list[Chunk], cache: Any, kept: int | Tensor) -> Tensor:
        device = self._model.device
        ends = [row.end for row in rows]
        slots = torch.arange(-max(ends), 0, device=device)
        positions = torch.tensor(ends, device=device)[:, None] + slots
        images = ImageRows(rows, device)
        ahead = images.ahead()
        optional = {
            "position_ids": images.positions(positions[:, -len(rows[0].tokens) :]),
            "logits_to_keep": kept,
        }
        with (
            images.given_to(self._model, None if ahead is None else partial(self._masks, ahead)),
            adapted([row.adapter for row in rows], lambda _, count: _owners(len(rows), count)),
        ):
            logits: Tensor = self._model(
                input_ids=torch.tensor([row.tokens for row in rows], device=device),
                attention_mask=(positions >= 0).long() if len(rows) > 1 else None,
                cache=cache,
                use_cache=cache is not None,
                **{name: value for name, value in optional.items() if name in self._parameters},
            ).logits
        return logits

    def _masks(self, ahead: Tensor, arguments: dict[str, Any]) -> Any:
        """The decoder's masks for tokens that see later ones. A batch has none: it only decodes."""
        cache, length = arguments["cache"], ahead.shape[1]
        embedded: Tensor = arguments["inputs_embeds"]

        def mask(layer: int) -> Tensor:
            window = self._family.windows[layer]
            num_keys = length if cache is None else cache.get_mask_sizes(length, layer)[0]
            keys = torch.arange(num_keys, device=ahead.device)
            queries = keys[-length:]
            hidden = hidden_keys(queries, queries + ahead[1 if window else 0], keys, window)
            lowest = torch.finfo(embedded.dtype).min
            return embedded.new_zeros(1, 1, length, num_keys).masked_fill(hidden, lowest)

        if not isinstance(arguments["attention_mask"], dict):
            return mask(0)
        kinds = self._family.layer_types
        return {kind: mask(kinds.index(kind)) for kind in set(kinds)}


@lru_cache(maxsize=8)
def _owners(num_sequences: int, num_rows: int) -> Tensor:
    """Padded sequences have as many rows each."""
    return torch.arange(num_sequences).repeat_interleave(num_rows // num_sequences)


def _worth_batching(chunks: list[Chunk]) -> list[int]:
    """The most sequences of similar length. One long row would pad all the short ones."""
    chunks = sorted(chunks, key=lambda chunk: chunk.end)
    best: list[Chunk] = []
    for last, longest in enumerate(chunks):
        num_tokens = 0
        for rows, chunk in enumerate(reversed(chunks[: last + 1]), start=1):
            num_tokens += max(chunk.end, PAGE_SIZE)
            if len(best) < rows <= MAX_PADDING_FACTOR * num_tokens / longest.end:
                best = chunks[last + 1 - rows : last + 1]
    return [chunk.sequence_id for chunk in best]
