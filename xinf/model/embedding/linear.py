"""Lays an encoder's matrices out for the CPU once. Stock torch does it again in every product."""

import os
from functools import cached_property

import torch
from torch import Tensor, nn

_USUAL_ROWS = 256  # a hint for the layout, which serves any number
# Every new shape of batch compiles a kernel. By default, a thousand stay in each of two caches.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


class PackedLinear(nn.Module):
    """The same float32 product as `nn.Linear`'s, by the oneDNN operators that Inductor emits."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.bias = stock.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(stock.weight.detach(), _USUAL_ROWS)

    @cached_property
    def weight(self) -> Tensor:
        """For the few models, such as T5, that look at a layer's matrix themselves."""
        dense: Tensor = self._packed.to_dense()
        return dense

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self._packed, self.bias, "none", [], ""
        )
        return product


def pack_linears(network: nn.Module) -> None:
    """Leaves other devices, processors and precisions as they are."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if is_x86 and hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        for name, capacity in _KERNEL_CACHES.items():
            os.environ.setdefault(name, capacity)
        _pack_children(network)


def _pack_children(parent: nn.Module) -> None:
    for name, layer in parent.named_children():
        if type(layer) is not nn.Linear:
            _pack_children(layer)
        elif layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            setattr(parent, name, PackedLinear(layer))
