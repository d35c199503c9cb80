"""The quantized checkpoints that the built-in engine reads. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any


@dataclass(frozen=True, slots=True)
class Method:
    packages: tuple[str, ...]  # that transformers needs for it
    # For one whose kernels would have to be fetched from the hub: the stored bits of a weight,
    # which is expanded to an ordinary one as it loads.
    expands_from_bits: int | None = None

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, self.packages))


METHODS = {  # by `model_format`
    "bnb": Method(("accelerate", "bitsandbytes")),
    "gptq": Method(("accelerate", "gptqmodel", "optimum")),
    "awq": Method(("accelerate", "gptqmodel")),
    "fp8": Method(("accelerate",), expands_from_bits=8),
    "mxfp4": Method((), expands_from_bits=4),
}


def settings_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for a checkpoint that is not quantized."""
    text = config.get("text_config") or {}
    return config.get("quantization_config") or text.get("quantization_config") or {}


def method_of(config: Mapping[str, Any]) -> Method | None:
    """`None` for a checkpoint that is not quantized, or in a way that is not known."""
    settings = settings_in(config)
    name = str(settings.get("quant_method", "")).lower()
    is_bnb = name == "bitsandbytes" or settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return METHODS.get("bnb" if is_bnb else name)
