"""Finds when each token is spoken, from where the decoder looks in the audio as it writes it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xinf.model.audio.network import TICK, Window
from xinf.model.audio.vocabulary import Vocabulary

_SMOOTHING = 7  # ticks


class Aligner:
    def __init__(self, model: Any, vocabulary: Vocabulary) -> None:
        self._decoder = model.model.decoder
        self._vocabulary = vocabulary
        layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
        later_half = [
            (layer, head) for layer in range(layers // 2, layers) for head in range(heads)
        ]
        named = getattr(model.generation_config, "alignment_heads", None) or ()
        # A distilled model may still name the layers of its teacher.
        self._heads = named if named and all(layer < layers for layer, _ in named) else later_half

    def boundaries(self, window: Window, text: Sequence[int], num_samples: int) -> list[int]:
        """The sample at which each token of `text` starts, and then the one where the last ends."""
        assert window.language is not None
        opening = self._vocabulary.opening(window.language, window.translate)
        tokens = [*opening, self._vocabulary.no_timestamps, *text, self._vocabulary.end]
        weights = self._attention(tokens, window.states, max(1, num_samples // TICK))
        spread, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
        weights = (weights - mean) / spread.clamp(min=1e-10)
        padded = nn.functional.pad(weights, (_SMOOTHING // 2, _SMOOTHING // 2), mode="replicate")
        smooth = padded.unfold(-1, _SMOOTHING, 1).median(-1).values.mean(0)
        # A position attends to the token that it predicts, which is the next one.
        return [tick * TICK for tick in best_path(smooth[len(opening) : -1].double().numpy())]

    def _attention(self, tokens: list[int], states: Tensor, num_ticks: int) -> Tensor:
        """[heads, tokens, ticks], worked out here because fused attention does not return it."""
        layers = [layer.encoder_attn for layer in self._decoder.layers]
        outputs: dict[nn.Module, Tensor] = {}

        def keep(projection: nn.Module, _: Any, output: Tensor) -> None:
            outputs[projection] = output[0].unflatten(-1, (layers[0].num_heads, -1))

        with ExitStack() as hooks:
            for index in {index for index, _ in self._heads}:
                hooks.enter_context(layers[index].q_proj.register_forward_hook(keep))
                hooks.enter_context(layers[index].k_proj.register_forward_hook(keep))
            inputs = torch.tensor([tokens], device=states.device)
            self._decoder(inputs, encoder_hidden_states=states[None], use_cache=False)
        scores = [
            outputs[layers[index].q_proj][:, head].float()
            @ outputs[layers[index].k_proj][:num_ticks, head].float().T
            for index, head in self._heads
        ]
        return torch.stack(scores).mul(layers[0].scaling).softmax(-1).cpu()


def best_path(gains: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping: the column at which the best corner-to-corner path enters each row."""
    rows, columns = gains.shape
    best = np.full((rows + 1, columns + 1), -np.inf)  # of the paths that end at each cell
    best[0, 0] = 0
    for row, gain in enumerate(gains):
        entering = np.maximum(best[row, :-1], best[row, 1:]) + gain
        along = gain.cumsum()
        best[row + 1, 1:] = np.maximum.accumulate(entering - along) + along
    entries = [0] * rows
    cell = (rows, columns)
    while cell != (0, 0):
        row, column = cell
        entries[row - 1] = column - 1
        cell = max((row - 1, column - 1), (row - 1, column), (row, column - 1), key=best.item)
    return entries
