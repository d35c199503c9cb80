"""Lets the runners be checked exactly on a model whose layers are quantized.

Quantized layers round by the shape and the content of a batch, which moves logits by more than a
faulty runner would. A runner is about attention and caches, so any map of each row alone can take
their place while it is checked.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn


@contextmanager
def exact_layers(model: nn.Module) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        for layer in filter(_is_quantized_projection, model.modules()):
            inputs, outputs = vars(layer)["in_features"], vars(layer)["out_features"]
            picks = torch.randint(inputs, (outputs,), generator=generator)
            undo.callback(setattr, layer, "forward", layer.forward)
            layer.forward = partial(_pick, picks)
        yield


def _is_quantized_projection(layer: nn.Module) -> bool:
    tensors = chain(layer.parameters(recurse=False), layer.buffers(recurse=False))
    is_packed = any(not x.is_floating_point() or hasattr(x, "quant_state") for x in tensors)
    return is_packed and {"in_features", "out_features"} <= vars(layer).keys()


def _pick(picks: Tensor, rows: Tensor) -> Tensor:
    return rows[..., picks.to(rows.device)].tanh()
