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
from xinf.model.llm.transformers.kernels.paging import Forward, PackedBatch, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels

NUM_PAGES = 3  # that `check_runner` writes to

TOLERANCE = 1e-3  # for the error's norm, relative to that of the expected values
NARROW_TOLERANCE = 2e-2  # the same in 16 bits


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


def check_matrices(kernels: Kernels, matrix_dtypes: set[torch.dtype]) -> None:
    """On random data, since preparing the model's own weights cannot be undone."""
    generator = torch.Generator().manual_seed(0)
    for dtype in matrix_dtypes:
        layer = nn.Linear(70, 50, bias=False, dtype=dtype).requires_grad_(False)
        x = torch.randn(29, 70, generator=generator)
        # Whole numbers up to 127 in every row, which int8 holds exactly too.
        layer.weight.copy_(torch.randint(-127, 128, (50, 70), generator=generator))[:, 0] = 127
        expected = x @ layer.weight.float().T
        kernels.prepare_weights(layer)
        compare(layer(x), expected)


def check_attention(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """A prefill and then a decode, on random data."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(41, n, 24, generator=generator).to(device, dtype) for n in (4, 2, 2)]
    results = []
    for implementation in (kernels, Kernels()):
        pages, attended = implementation.allocate(2, inputs[1], inputs[2]), []
        for start, end in ((0, 40), (40, 41)):
            batch = PackedBatch([Chunk(0, (0,) * (end - start), start, (1, 0), True)], device)
            queries, keys, values = (x[start:end] for x in inputs)
            implementation.store(pages, keys, values, batch)
            attended.append(implementation.attend(queries, pages, batch, Scoring(0.2, window=35)))
        results.append(torch.cat(attended))
    compare(results[0], results[1], _tolerance(dtype))


def check_replay(
    replay: Forward, forward: Forward, device: torch.device, row: Tensor | None
) -> None:
    """Two decodes that fill a graph's batch, so that both ways run the very same kernels."""

    def batch(*chunks: Chunk) -> PackedBatch:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        return PackedBatch(chunks, device, None if row is None else row.expand(rows, -1))

    forward(batch(Chunk(0, (1, 2, 3), 0, (2,), True), Chunk(1, (4,), 0, (1,), True)))
    for at in range(2):
        chunks = Chunk(0, (5 + at,), 3 + at, (2,), True), Chunk(1, (7,), 1 + at, (1,), True)
        actual, expected = replay(batch(*chunks)).logits, forward(batch(*chunks)).logits
        compare(actual, expected, _tolerance(expected.dtype))


def _tolerance(dtype: torch.dtype) -> float:
    return TOLERANCE if dtype == torch.float32 else NARROW_TOLERANCE


def check_runner(runner: Runner, model: Any, context_length: int, tolerance: float) -> None:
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
    compare(actual, torch.stack(expected), tolerance)


def compare(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    # Centred, because a large offset common to all logits would hide any error.
    spread = (expected - expected.mean(dim=1, keepdim=True)).norm(dim=1)
    error = float(((actual - expected).norm(dim=1) / spread).max())
    if not error <= tolerance:
        raise MismatchError(f"its results differ from stock by {error:.1e}, over {tolerance:.0e}")
