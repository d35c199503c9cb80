"""Checks each fast path against what it replaces, before any request depends on it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from xinf.engine.options import PAGE_SIZE, pages_for
from xinf.engine.step import Chunk, Step
from xinf.model.llm.transformers.executor import Runner
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels

NUM_PAGES = 3  # that `check_runner` writes to

_TOLERANCE = 1e-3  # for the error's norm, relative to that of the expected values


class MismatchError(Exception):
    """A fast path gave other numbers than the code it stands for."""


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Widen each weight as it is used, so that no second model is held.

    In 16 bits, rounding alone moves a real model's logits by more than many faults do.
    """
    with ExitStack() as undo:
        for module in list(model.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dtype in (torch.float16, torch.bfloat16):
                    parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
                    undo.callback(parametrize.remove_parametrizations, module, name, False)
        yield


def check_kernels(kernels: Kernels, matrix_dtypes: set[torch.dtype]) -> None:
    """On random data, since preparing the model's own weights cannot be undone."""
    generator = torch.Generator().manual_seed(0)
    for dtype in matrix_dtypes:
        layer = nn.Linear(70, 50, bias=False, dtype=dtype).requires_grad_(False)
        x = torch.randn(29, 70, generator=generator)
        expected = x @ layer.weight.float().T
        kernels.prepare_weights(layer)
        compare(layer(x), expected)

    batch = PackedBatch([Chunk(0, (0,) * 40, 0, (1, 0), True)], torch.device("cpu"))
    queries, keys, values = (torch.randn(40, heads, 24, generator=generator) for heads in (4, 2, 2))
    results = []
    for implementation in (kernels, Kernels()):
        pages = implementation.allocate(2, keys, values)
        implementation.store(pages, keys, values, batch)
        results.append(implementation.attend(queries, pages, batch, Scoring(0.2, window=35)))
    compare(results[0], results[1])


def check_runner(runner: Runner, model: Any, context_length: int) -> None:
    """Two sequences prefill in chunks, decode together and part, against each one run whole."""
    draw = random.Random(0)
    vocab_size = model.config.get_text_config(decoder=True).vocab_size
    lengths = min(PAGE_SIZE + 3, context_length), min(7, context_length)
    tokens = [tuple(draw.randrange(vocab_size) for _ in range(length)) for length in lengths]
    pages = (2, 0), (1,)

    def chunk(sequence: int, start: int, stop: int | None, *, needs_logits: bool = True) -> Chunk:
        start, stop, _ = slice(start, stop).indices(lengths[sequence])
        table = pages[sequence][: pages_for(stop)]
        return Chunk(sequence, tokens[sequence][start:stop], start, table, needs_logits)

    steps = [
        Step((chunk(0, 0, 3, needs_logits=False),)),
        Step((chunk(0, 3, -1), chunk(1, 0, -2))),
        Step((chunk(0, -1, None), chunk(1, -2, -1))),
        Step((chunk(1, -1, None),), released=(0,)),
    ]
    actual = torch.cat([runner(step).logits for step in steps][1:])
    runner(Step((), released=(1,)))
    whole = [model(torch.tensor([ids], device=model.device)).logits[0] for ids in tokens]
    expected = [whole[c.sequence_id][c.end - 1] for step in steps[1:] for c in step.chunks]
    compare(actual, torch.stack(expected))


def compare(actual: Tensor, expected: Tensor) -> None:
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    # Centred, because a large offset common to all logits would hide any error.
    spread = (expected - expected.mean(dim=1, keepdim=True)).norm(dim=1)
    error = float(((actual - expected).norm(dim=1) / spread).max())
    if not error <= _TOLERANCE:
        raise MismatchError(f"its results differ from stock by {error:.1e}, over {_TOLERANCE:.0e}")
