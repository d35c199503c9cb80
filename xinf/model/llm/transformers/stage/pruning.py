"""Loads a stock model with one stage's tensors only.

What is left is still a causal model, so the usual runners and checks apply to it. Other stages'
layers pass their input on. A small random table stands in for an absent embedding, and without the
head its output is the hidden state.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from xinf.errors import LaunchError
from xinf.model import blocks, files
from xinf.model.blocks import Shard

_STAND_IN_ROWS = 64


class PassThrough(nn.Module):
    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


class Inlet(PassThrough):
    """The layer before a stage's first. A step replaces its output with the incoming state."""


class _StandIn(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input % _STAND_IN_ROWS)


class StageCheckpoint:
    """Has the `from_pretrained` of an auto class."""

    def __init__(self, folder: Path, shard: Shard) -> None:
        self._folder = folder
        self._shard = shard

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Mapped, so that what is not read takes no memory."""
        opened: list[Any] = [safe_open(path, "pt") for path in self._files()]
        found = blocks.by_block(
            {name: (file, name) for file in opened for name in file.offset_keys()}
        )
        own = (each for block in self._shard.blocks() for each in found[block].items())
        return {name: file.get_tensor(stored_name) for name, (file, stored_name) in own}

    def from_pretrained(self, folder: Path, trust_remote_code: bool, **arguments: Any) -> Any:
        config = transformers.AutoConfig.from_pretrained(folder, tie_word_embeddings=False)
        stock_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # or it lists the common tensors that it lacks
        try:
            with register_module_module_registration_hook(self._prune):  # type: ignore[arg-type]
                model, report = stock_class.from_pretrained(
                    None, config=config, state_dict=self.tensors, **arguments
                )
        finally:
            transformers.logging.set_verbosity(verbosity)
            del self.tensors
        if not self._shard.is_first:
            generator = torch.Generator().manual_seed(0)
            table = torch.randn(_STAND_IN_ROWS, config.hidden_size, generator=generator)
            weight = table.to(model.device, model.dtype)
            model.set_input_embeddings(_StandIn(_STAND_IN_ROWS, config.hidden_size, _weight=weight))
        return model, report

    def _files(self) -> list[Path]:
        if own := blocks.files_of(self._shard, self._folder):
            return own
        names = files.weight_files(path.name for path in self._folder.iterdir())
        if not all(name.endswith(".safetensors") for name in names):
            raise LaunchError(blocks.NEEDS_SAFETENSORS)
        return [self._folder / name for name in names]

    def _prune(self, parent: nn.Module, name: str, child: nn.Module) -> nn.Module | None:
        """Called for each module as the model is built, before any has memory."""
        shard = self._shard
        if isinstance(child, transformers.PreTrainedModel):
            _prune_decoder(child, shard)
        return PassThrough() if name == "lm_head" and not shard.is_last else None


def _prune_decoder(decoder: nn.Module, shard: Shard) -> None:
    absent = () if shard.is_first else ("embed_tokens", "wte")
    for name, child in list(decoder.named_children()):
        if name in ("layers", "h") and isinstance(child, nn.ModuleList):
            for index in (*range(shard.start), *range(shard.end, len(child))):
                child[index] = Inlet() if index == shard.start - 1 else PassThrough()
        elif name in absent or (name in ("norm", "ln_f") and not shard.is_last):
            setattr(decoder, name, PassThrough())
