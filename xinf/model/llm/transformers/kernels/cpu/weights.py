"""Weights packed for the CPU kernels, which stock modules take for float32 tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from xinf.model.llm.transformers.checkpoint import is_matrix
from xinf.model.llm.transformers.kernels.cpu import linear
from xinf.model.llm.transformers.kernels.cpu.program import Batch, Program
from xinf.model.llm.transformers.kernels.cpu.tile import LANES, PANEL

_ALIGNMENT = 64


class PackedWeight(Tensor):
    """Products and lookups read the panels. Any other use gets a widened copy: slow but right."""

    panels: Tensor
    is_transposed: bool  # [depth, outputs], as in `x @ weight`

    @staticmethod
    def __new__(cls: Any, weight: Tensor, panels: Tensor, is_transposed: bool) -> Any:
        return Tensor._make_wrapper_subclass(cls, weight.shape, dtype=torch.float32)

    def __init__(self, weight: Tensor, panels: Tensor, is_transposed: bool) -> None:
        self.panels = panels
        self.is_transposed = is_transposed
        self._num_outputs = weight.shape[is_transposed]
        linear.pack(weight.T if is_transposed else weight, panels)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        match args:
            case x, PackedWeight(is_transposed=False) as weight, *rest:
                if function is functional.linear and not kwargs:
                    return weight.project(x, *rest)
                if function is functional.embedding:
                    return weight.look_up(x)
            case x, PackedWeight(is_transposed=True) as weight if function is Tensor.matmul:
                return weight.project(x)
            case bias, x, PackedWeight(is_transposed=True) as weight if function is torch.addmm:
                if not kwargs:
                    return weight.project(x, bias)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.widen, (args, kwargs or {}))
        return function(*args, **kwargs)

    def project(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = torch.empty(len(rows), len(self.panels) * PANEL)
        product = linear.linear(rows, self.panels, None, out)
        Program([product]).run(Batch(len(rows), torch.get_num_threads()))
        out = out[:, : self._num_outputs].contiguous().view(*x.shape[:-1], self._num_outputs)
        return out if bias is None else out.add_(bias)

    def look_up(self, ids: Tensor) -> Tensor:
        return linear.by_output(self.panels)[ids // PANEL, ids // LANES % 2, ids % LANES].float()

    def widen(self) -> Tensor:
        weight = linear.by_output(self.panels).flatten(0, 2)[: self._num_outputs].float()
        return weight.T if self.is_transposed else weight


def pack_weights(model: nn.Module) -> None:
    """Replace every matrix in place. Tied matrices stay one."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if is_matrix(module, name, parameter):
                owners.setdefault(id(parameter), []).append((module, name))
            else:  # a copy, so that nothing keeps the checkpoint mapped
                parameter.data = parameter.data.clone()
    arena = _Arena()
    for (first, name), *others in owners.values():
        weight = getattr(first, name).data
        is_transposed = isinstance(first, Conv1D) or getattr(first, "is_transposed", False)
        if weight.ndim == 3:  # experts, which stock code takes by index
            delattr(first, name)
            setattr(first, name, tuple(arena.pack(expert, is_transposed) for expert in weight))
            continue
        packed: Any = arena.pack(weight, is_transposed)
        for module, alias in (first, name), *others:
            module._parameters[alias] = packed


class _Arena:
    """Hands out memory from large numpy blocks, for which Linux grants huge pages."""

    _BLOCK_BYTES = 1 << 28

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, is_transposed: bool) -> PackedWeight:
        shape = linear.panels_shape(weight.T if is_transposed else weight)
        size = math.prod(shape) * weight.element_size()
        if len(self._free) < size + _ALIGNMENT:
            block = np.empty(max(size + _ALIGNMENT, self._BLOCK_BYTES), np.uint8)
            self._free = torch.from_numpy(block)
        start = -self._free.data_ptr() % _ALIGNMENT
        memory, self._free = self._free[start : start + size], self._free[start + size :]
        return PackedWeight(weight, memory.view(weight.dtype).view(shape), is_transposed)
