"""Reads a LoRA adapter as PEFT saves it, and refuses one that would not give PEFT's results."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from xinf.engine.adapter import Adapter
from xinf.errors import InvalidRequestError
from xinf.model.llm.transformers.adapters.weights import LoraWeights, LowRank

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(
    r"base_model\.model\.(?P<layer>.+)\."
    r"(?:lora_(?:embedding_)?(?P<part>[AB])(?:\.weight)?|base_layer\.(?P<own>weight|bias))"
)
_ROUTED = re.compile(r"\.(experts|router)\b|\.gate$")
# Each makes an adapter more than a low-rank sum.
_VARIANTS = """use_dora use_qalora use_bdlora lora_bias modules_to_save trainable_token_indices
target_parameters layer_replication alora_invocation_tokens arrow_config kasa_config
ensure_weight_tying""".split()
# The others, such as PiSSA and LoftQ, also change the model's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class _MisfitError(Exception):
    pass


def read_adapter(model: Any, name: str, path: str) -> Adapter:
    try:
        folder = _folder(path)
        config = _read_config(folder)
        pairs = _pairs(model, _read_tensors(folder))
        layers = dict(_low_rank(model, config, layer, **parts) for layer, parts in pairs.items())
    except _MisfitError as misfit:
        raise InvalidRequestError(
            f"The adapter {name!r:.80} in {path} cannot be used: {misfit}.",
            param="local_path",
            code="invalid_adapter",
        ) from None
    return Adapter(path, LoraWeights(layers))


def _folder(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise _MisfitError("it is in the home of a user who does not exist") from None


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
    except OSError as error:
        raise _MisfitError(f"its adapter_config.json cannot be read ({error.strerror})") from None
    except ValueError as error:
        raise _MisfitError(f"its adapter_config.json is not valid JSON ({error})") from None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise _MisfitError("its adapter_config.json does not have the peft_type LORA")
    variants = [name for name in _VARIANTS if config.get(name)]
    variants += ["bias"] if config.get("bias", "none") != "none" else []
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        variants.append(f"init_lora_weights to {config['init_lora_weights']!r:.40}")
    if variants:
        raise _MisfitError(
            f"it sets {variants[0]}, and only plain LoRA is served beside the base model. Merge "
            "it into the model, and launch that"
        )
    return config


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise _MisfitError(f"it has no {_WEIGHT_FILES[0]}")
    try:
        return dict(load_state_dict(str(path), weights_only=True))
    except Exception as error:  # noqa: BLE001 - each format's reader has errors of its own
        raise _MisfitError(f"{path.name} cannot be read ({error!s:.200})") from None


def _pairs(model: Any, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    pairs: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(key)):
            raise _MisfitError(f"its tensor {key} is not part of a LoRA layer")
        if match["part"]:
            pairs[match["layer"]][match["part"].lower()] = tensor
            continue
        # PEFT saves an adapted embedding whole, in case it was resized.
        own = getattr(_find(model, match["layer"]), match["own"], None)
        if own is None or own.shape != tensor.shape or not torch.equal(own.to(tensor), tensor):
            raise _MisfitError(f"it was trained on a model with another {match['layer']}")
    if not pairs:
        raise _MisfitError("it has no LoRA layers")
    if half := next((layer for layer, parts in pairs.items() if len(parts) < 2), None):
        raise _MisfitError(f"it has only one of the two matrices of {half}")
    return pairs


def _find(model: Any, path: str) -> Any:
    """An adapter of an image-text model may know its decoder by another of transformers' paths."""
    decoder = model.get_decoder()
    within_decoder = re.sub(r"^(model\.|language_model\.)+", "", path)
    served = {*decoder.modules(), model.get_output_embeddings()}
    for root, name in ((model, path), (decoder, within_decoder), (model, within_decoder)):
        try:
            layer = root.get_submodule(name)
        except AttributeError:
            continue
        if layer in served:
            return layer
    raise _MisfitError(f"it adapts {path}, which this model's text decoder does not have")


def _low_rank(
    model: Any, config: dict[str, Any], path: str, a: Tensor, b: Tensor
) -> tuple[nn.Module, LowRank]:
    if _ROUTED.search(path):
        raise _MisfitError(f"it adapts {path}, and experts and their router take no adapters")
    layer = _find(model, path)
    inputs, outputs = _widths(layer, path)
    rank, alpha = _setting(config, "r", "rank", path), _setting(config, "lora_alpha", "alpha", path)
    if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
        raise _MisfitError(
            f"{path} maps {inputs} values to {outputs} in this model, and the adapter's rank is "
            f"{rank}, but its matrices are {list(a.shape)} and {list(b.shape)}"
        )
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    scale *= float(getattr(layer, "embed_scale", 1))
    # Copies, so that nothing keeps the file mapped.
    down, up = (x.to(model.device, torch.float32, copy=True).contiguous() for x in (a, b.T))
    if not (down.isfinite().all() and up.mul_(scale).isfinite().all()):
        raise _MisfitError(f"the matrices of {path} are not finite")
    return layer, LowRank(down, up)


def _widths(layer: Any, path: str) -> tuple[int, int]:
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    if not hasattr(layer, "in_features"):  # which quantized layers have too
        raise _MisfitError(f"it adapts {path}, which is a {type(layer).__name__}")
    return layer.in_features, layer.out_features


def _setting(config: dict[str, Any], name: str, pattern_name: str, path: str) -> float:
    """The layer's own value, if the end of its path matches a pattern."""
    try:
        patterns = (config.get(f"{pattern_name}_pattern") or {}).items()
        own = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", path))
        value = next(own, config.get(name, 8))
    except (re.error, AttributeError):
        raise _MisfitError(f"its {pattern_name}_pattern does not map patterns to numbers") from None
    if type(value) not in (int, float) or (name == "r" and value < 1):
        raise _MisfitError(f"its {name} is {value!r:.40}")
    number: float = value
    return number
