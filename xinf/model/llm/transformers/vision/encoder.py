"""Everything that a model does with an image before its text decoder runs.

Families differ in all of it, so none of it is rewritten here. Stock `generate` runs on a short
prompt with the image, and is stopped where it calls the decoder. That call's arguments, cut to the
image's tokens, are the image's features.
"""

import copy
import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import GenerationConfig

from xinf.model.llm.transformers.vision.processor import Inputs, moved

_SET_BY_RUNNERS = {"attention_mask", "position_ids", "cache"}


@dataclass(frozen=True)
class Features:
    """Arguments of the decoder, by name. They are kept in the host's memory."""

    by_token: dict[str, Tensor]  # [tokens, ...], such as `inputs_embeds`
    by_patch: dict[str, Any]  # trees of [patches, ...], such as Qwen3-VL's for deeper layers
    is_patch: Tensor  # [tokens], false for the text between an image's rows or tiles
    ahead: Tensor  # [2, tokens]: how many later tokens each sees, in full and in sliding layers

    @property
    def nbytes(self) -> int:
        leaves = tree_leaves([*vars(self).values()])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))

    def blocks(self) -> list[range]:
        """The stretches in which tokens see later ones."""
        reach = torch.arange(len(self.is_patch)) + self.ahead.amax(dim=0)
        blocks: list[range] = []
        for first, last in enumerate(reach.tolist()):
            if last > first and not (blocks and last in blocks[-1]):
                blocks.append(range(first, last + 1))
        return blocks


class _DecoderCall(Exception):
    """Carries the decoder's arguments out of `generate`."""


class Encoder:
    """It may run while another thread steps the same model."""

    def __init__(self, model: Any) -> None:
        decoder = model.get_decoder()
        if decoder.config is model.config:
            raise ValueError("its text decoder is not a module of its own")
        self.patch_token: int = model.config.image_token_id
        self.width: int = decoder.config.hidden_size
        self._names = inspect.signature(decoder.forward).parameters.keys() - _SET_BY_RUNNERS
        path = next(name for name, module in model.named_modules() if module is decoder)
        self._front = _stopping_at(model, path.split("."))
        self._front.generation_config = GenerationConfig()

    def drift(self, inputs: Inputs, span: slice) -> Tensor | None:
        """How far positions are from a plain count: [axes, the image's tokens and then any later].

        It is needed even when the image's KV is cached, so it takes no encoding.
        """
        tokens = inputs["input_ids"]
        positions = self._front._prepare_position_ids_for_generation(tokens, dict(inputs))
        drift: Tensor = positions.flatten(0, -2) - torch.arange(tokens.shape[1])
        return drift[:, span.start : span.stop + 1] if drift.any() else None

    @torch.inference_mode()
    def encode(self, inputs: Inputs, span: slice) -> Features:
        arguments = self._decoder_arguments(inputs)
        tokens = inputs["input_ids"]
        is_patch = tokens[0, span] == self.patch_token
        by_token, by_patch = {}, {}
        for name in self._names & arguments.keys():
            value = arguments[name]
            tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
            if isinstance(value, Tensor) and value.shape[:2] == tokens.shape:
                by_token[name] = value[0, span].cpu()
            elif {tensor.shape[:1] for tensor in tensors} == {(int(is_patch.sum()),)}:
                by_patch[name] = tree_map_only(Tensor, Tensor.cpu, value)
        if "inputs_embeds" not in by_token:
            raise ValueError("its images are not embedded among the prompt's tokens")
        return Features(by_token, by_patch, is_patch, _ahead(arguments.get("attention_mask"), span))

    def _decoder_arguments(self, inputs: Inputs) -> dict[str, Any]:
        try:
            self._front.generate(**moved(inputs, self._front), max_new_tokens=1)
        except _DecoderCall as call:
            arguments: dict[str, Any] = call.args[0]
            return arguments
        raise ValueError("it does not call its text decoder")


def _stopping_at(module: nn.Module, path: list[str]) -> Any:
    """A twin that shares the weights, but not the hooks, configs and state that a step changes."""

    def stop(*_: Any, **arguments: Any) -> NoReturn:
        raise _DecoderCall(arguments)

    twin: Any = copy.copy(module)
    vars(twin).update({k: copy.copy(v) for k, v in vars(module).items() if isinstance(v, dict)})
    if hasattr(module, "config"):
        twin.config = copy.deepcopy(module.config)
    if path:
        setattr(twin, path[0], _stopping_at(getattr(module, path[0]), path[1:]))
    else:
        twin.forward = stop
    return twin


def _ahead(masks: Any, span: slice) -> Tensor:
    ahead = torch.zeros(2, span.stop - span.start, dtype=torch.int64)
    for row, kind in zip(ahead, ("full_attention", "sliding_attention"), strict=True):
        mask = masks.get(kind) if isinstance(masks, dict) else masks
        if mask is None or mask.ndim < 4:  # the decoder will make a causal one
            continue
        later = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].triu(1).cpu()
        if later.sum() != later[span, span].sum():
            raise ValueError("its attention is not causal outside an image")
        row.copy_(later[span].sum(dim=1))
    return ahead
