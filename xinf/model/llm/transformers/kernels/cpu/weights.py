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
from xinf.model.llm.transformers.kernels.cpu import int8, linear
from xinf.model.llm.transformers.kernels.cpu.program import Batch, Operation, Program
from xinf.model.llm.transformers.kernels.cpu.tile import LANES, PANEL

_ALIGNMENT = 64


class PackedWeight(Tensor):
    """Products and lookups read the panels. Any other use gets a widened copy: slow but right."""

    panels: Tensor
    scales: Tensor | None  # of each output, if they are int8
    is_transposed: bool  # [depth, outputs], as in `x @ weight`

    @staticmethod
    def __new__(cls: Any, weight: Tensor, *_: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, weight.shape, dtype=torch.float32)

    def __init__(self, weight: Tensor, is_transposed: bool, is_int8: bool, arena: "_Arena") -> None:
        self.is_transposed, self.scales = is_transposed, None
        weight = weight.T if is_transposed else weight
        self._num_outputs, self._depth = weight.shape
        if is_int8:
            weight, scales = int8.quantize(weight)
            self.scales = functional.pad(scales, (0, -len(scales) % PANEL))
        self.panels = arena.take(linear.panels_shape(weight), weight.dtype)
        linear.pack(weight, self.panels)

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
        narrowing, rows = self.inputs_from(rows)
        product = linear.linear(rows, self.panels, self.scales, None, out)
        Program(narrowing, [product]).run(Batch(len(rows), torch.get_num_threads()))
        out = out[:, : self._num_outputs].contiguous().view(*x.shape[:-1], self._num_outputs)
        return out if bias is None else out.add_(bias)

    def inputs_from(
        self, x: Tensor, buffer: Tensor | None = None
    ) -> tuple[list[Operation], Tensor]:
        """The stage that must come before a product, and what to give the product."""
        if self.scales is None:
            return [], x
        buffer = int8.buffer_for(*x.shape) if buffer is None else buffer
        return [int8.narrow(x, buffer)], buffer

    def look_up(self, ids: Tensor) -> Tensor:
        rows = linear.by_output(self.panels)[ids // PANEL, ids // LANES % 2, ids % LANES]
        return (
            rows.float()
            if self.scales is None
            else int8.dequantize(rows, self.scales[ids], self._depth)
        )

    def widen(self) -> Tensor:
        weight = self.look_up(torch.arange(self._num_outputs))
        return weight.T if self.is_transposed else weight


def pack_weights(model: nn.Module, is_int8: bool) -> None:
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
            setattr(
                first,
                name,
                tuple(PackedWeight(expert, is_transposed, is_int8, arena) for expert in weight),
            )
            continue
        packed: Any = PackedWeight(weight, is_transposed, is_int8, arena)
        for module, alias in (first, name), *others:
            module._parameters[alias] = packed


class _Arena:
    """Hands out memory from large numpy blocks, for which Linux grants huge pages."""

    _BLOCK_BYTES = 1 << 28

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._free) < size + _ALIGNMENT:
            block = np.empty(max(size + _ALIGNMENT, self._BLOCK_BYTES), np.uint8)
            self._free = torch.from_numpy(block)
        start = -self._free.data_ptr() % _ALIGNMENT
        memory, self._free = self._free[start : start + size], self._free[start + size :]
        return memory.view(dtype).view(shape)
