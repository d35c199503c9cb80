"""What adapters, given embeddings and an earlier stage change in a pass through stock modules."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xinf.model.llm.transformers.adapters.rows import Owners, adapted
from xinf.model.llm.transformers.hooks import after
from xinf.model.llm.transformers.kernels.paging import PackedBatch
from xinf.model.llm.transformers.stage.pruning import Inlet


@contextmanager
def edited_rows(
    model: Any, batch: PackedBatch, only: Container[nn.Module] | None = None
) -> Iterator[None]:
    """`only` has the layers that will be called, if that is not all of them."""
    with ExitStack() as edits:
        if any(adapters := [chunk.adapter for chunk in batch.chunks]):
            edits.enter_context(adapted(adapters, _owners(model, batch), only))
        if batch.embeddings is not None:
            overwrite = partial(_overwrite, *batch.embeddings)
            edits.enter_context(after(model.get_input_embeddings(), overwrite))
        if (incoming := batch.incoming) is not None and only is None:
            inlet = next(each for each in model.modules() if isinstance(each, Inlet))
            edits.enter_context(after(inlet, lambda *_: incoming[None]))
        yield


def _owners(model: Any, batch: PackedBatch) -> Owners:
    def repeated(counts: list[int]) -> Tensor:
        return torch.repeat_interleave(torch.tensor(counts))

    head = model.get_output_embeddings()
    of_tokens = repeated([len(chunk.tokens) for chunk in batch.chunks])
    of_logits = of_tokens[batch.logit_rows.cpu()]

    def owners(layer: nn.Module, num_rows: int) -> Tensor:
        if layer is head:
            return of_logits
        if num_rows == batch.num_rows:
            return of_tokens
        # Latent attention expands all that it has cached.
        of_contexts = repeated([len(positions) for positions in batch.context_positions])
        if num_rows != len(of_contexts):
            raise ValueError(f"a {type(layer).__name__} gets only some of a step's tokens")
        return of_contexts

    return owners


def _overwrite(rows: Tensor, given: Tensor, _: Tensor, embedded: Tensor) -> None:
    embedded[..., rows, :] = given.to(embedded.dtype)
