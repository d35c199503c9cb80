"""Loads a stock model in the precision that suits the device."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoQuantizationConfig

from xinf.errors import LaunchError
from xinf.model import files
from xinf.model.blocks import Shard
from xinf.model.llm.transformers.quantization import method_of, settings_in
from xinf.model.llm.transformers.stage.pruning import StageCheckpoint

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in files.weight_files(path.name for path in folder.iterdir())]


def is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether this is the weight of a projection, an embedding table or a stack of experts."""
    if parameter.ndim == 3:
        return name.endswith("_proj") and _has_experts(module)
    return name == "weight" and isinstance(module, nn.Linear | nn.Embedding | Conv1D)


def _has_experts(module: nn.Module) -> bool:
    """Only classes behind transformers' experts interface are known to take experts by index."""
    return hasattr(module, "_apply_gate")


def is_quantized(model: nn.Module) -> bool:
    """Whether its layers are a quantization library's, whose weights only that library can read."""
    return getattr(model, "is_quantized", False)


def load_model(
    folder: Path,
    device: torch.device,
    dtype_name: str,
    shard: Shard | None = None,
    **arguments: Any,
) -> Any:
    """On an accelerator everything has one dtype. On a CPU only the matrices are ever narrow."""
    stage = StageCheckpoint(folder, shard) if shard else None
    arguments |= {"auto_class": stage} if stage else {}
    is_trusted = arguments.get("trust_remote_code", False)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted).to_dict()
    if settings := settings_in(config):
        if (method := method_of(config)) is None:  # transformers may load it as if it were not
            raise LaunchError(f"This engine cannot read {settings.get('quant_method')} weights.")
        if not method.expands_from_bits:
            return _from_pretrained(folder, dtype=dtype_name, device_map=device, **arguments)
        expanding = AutoQuantizationConfig.from_dict({**settings, "dequantize": True})
        arguments["quantization_config"] = expanding
        if dtype_name == "auto":
            dtype_name = "float32" if config.get("dtype") == "float32" else "bfloat16"
    if device.type != "cpu":
        return _from_pretrained(folder, dtype=dtype_name, **arguments).to(device)
    if dtype_name == "auto":
        dtype, other_shapes = _stored_dtype(
            list(stage.tensors.values()) if stage else _tensors(folder)
        )
    else:
        dtype, other_shapes = getattr(torch, dtype_name), set()

    def narrow(module: nn.Module, name: str, parameter: Tensor) -> nn.Parameter | None:
        if not (parameter.is_meta and is_matrix(module, name, parameter)):
            return None
        if parameter.dtype == dtype or parameter.shape in other_shapes:
            return None
        return nn.Parameter(parameter.to(dtype))

    # transformers loads each tensor in the dtype of its placeholder. Building the model in 16 bits
    # instead would round its constants, such as Gemma's embedding scale.
    with register_module_parameter_registration_hook(narrow):  # type: ignore[arg-type]
        arguments = {"experts_implementation": "eager", **arguments}
        return _from_pretrained(folder, dtype=torch.float32, **arguments)


def _tensors(folder: Path) -> list[Tensor]:
    return [
        tensor
        for path in weight_files(folder)
        for tensor in load_state_dict(str(path), map_location="meta").values()
    ]


def _stored_dtype(tensors: list[Tensor]) -> tuple[torch.dtype, set[torch.Size]]:
    """The dtype of most of the checkpoint, and the shapes of tensors that have another."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.numel()
    dtype = max(_FLOATS, key=lambda candidate: sizes[candidate])
    return dtype, {tensor.shape for tensor in tensors if tensor.dtype != dtype}


def _from_pretrained(folder: Path, auto_class: Any = AutoModelForCausalLM, **arguments: Any) -> Any:
    arguments = {"trust_remote_code": False, "output_loading_info": True, **arguments}
    loaded: Any = auto_class.from_pretrained(folder, **arguments)
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ValueError(  # not final: one without its vision encoder may still serve text
            f"The checkpoint lacks {len(missing)} of the tensors that {type(model).__name__} "
            f"needs, such as {missing[0]}. It is incomplete, or not a text generation model."
        )
    return model.requires_grad_(False)
