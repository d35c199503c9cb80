"""Runs Whisper on windows of up to 30 seconds, several at once.

transformers' `generate` gives a whole batch one prompt, task and temperature, and cannot be paused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperTimeStampLogitsProcessor

from xinf.model.audio.recording import SAMPLE_RATE, Samples
from xinf.model.audio.vocabulary import Vocabulary

WINDOW = 30 * SAMPLE_RATE
TICK = SAMPLE_RATE // 50  # the samples to one of the encoder's states, and to one timestamp
LATEST_START = SAMPLE_RATE  # of a window's first segment

_MIN_TEMPERATURE = 1e-4  # dividing by less could overflow


@dataclass(eq=False)
class Window:
    """One attempt at a stretch of audio."""

    samples: Samples
    context: tuple[int, ...]
    language: str | None  # `None` until it is detected
    translate: bool
    temperature: float
    seed: int
    is_wanted: bool = True

    # What the network has made of it so far.
    states: Tensor = field(init=False)  # [ticks, width]
    no_speech_prob: float = 0.0
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    is_done: bool = False

    @property
    def avg_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)  # the end token has one too


class Network:
    def __init__(self, model: Any, extractor: Any, vocabulary: Vocabulary) -> None:
        self._model = model
        self._extractor = extractor
        self._vocabulary = vocabulary
        markers = range(vocabulary.end + 1, vocabulary.first_timestamp)
        self._banned = self._tensor([*(model.generation_config.suppress_tokens or ()), *markers])
        rules: Any = SimpleNamespace(
            no_timestamps_token_id=vocabulary.no_timestamps,
            eos_token_id=vocabulary.end,
            max_initial_timestamp_index=LATEST_START // TICK,
        )
        self._order_timestamps: Any = WhisperTimeStampLogitsProcessor(rules, begin_index=0)

    def transcribe(self, windows: Sequence[Window]) -> Iterator[None]:
        """Fills the windows in, and pauses after each pass through the encoder or the decoder."""
        for window in windows:
            if window.is_wanted:
                self._listen(window)
                yield
        if wanted := [window for window in windows if window.is_wanted]:
            yield from self._write(wanted)

    def _listen(self, window: Window) -> None:
        """Encode it, and ask the decoder whether it is speech, and in which language."""
        waveform = window.samples.astype(np.float32) / 2**15
        features = self._extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        spectrogram = features.input_features.to(self._model.device, self._model.dtype)
        states = self._model.model.encoder(spectrogram).last_hidden_state
        start = self._tensor([[self._vocabulary.start]])
        logits = self._decode(start, encoder_hidden_states=states, use_cache=False)[0][0]
        window.states = states[0]
        window.no_speech_prob = float(logits.softmax(-1)[self._vocabulary.no_speech])
        if window.language is None:
            languages = self._vocabulary.languages
            window.language = list(languages)[int(logits[list(languages.values())].argmax())]

    def _write(self, windows: list[Window]) -> Iterator[None]:
        prompts = [self._prompt(window) for window in windows]
        width = max(map(len, prompts))
        inputs = self._tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        states = torch.stack([window.states for window in windows])
        cache = None
        while True:
            logits, cache = self._decode(
                inputs,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :],
                encoder_hidden_states=states,
                cache=cache,
                use_cache=True,
            )
            self._extend(windows, logits)
            yield
            rows = [row for row, each in enumerate(windows) if each.is_wanted and not each.is_done]
            if not rows:
                return
            if len(rows) < len(windows):
                windows, mask, states = [windows[row] for row in rows], mask[rows], states[rows]
                cache.batch_select_indices(self._tensor(rows))
            inputs = self._tensor([window.tokens[-1:] for window in windows])
            mask = torch.cat([mask, torch.ones_like(inputs)], dim=1)

    def _prompt(self, window: Window) -> list[int]:
        assert window.language is not None
        return [*window.context, *self._vocabulary.opening(window.language, window.translate)]

    def _decode(self, inputs: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        """The last position's logits, [windows, vocabulary], and the cache."""
        output = self._model.model.decoder(inputs, **arguments)
        return self._model.proj_out(output.last_hidden_state[:, -1]).float(), output.get("cache")

    def _extend(self, windows: Sequence[Window], logits: Tensor) -> None:
        """Give each window its next token."""
        logits[:, self._banned] = -torch.inf
        written = self._tensor([window.tokens for window in windows])
        logprobs = self._order_timestamps(written, logits).log_softmax(-1)
        chosen = logprobs.argmax(-1)
        for row, window in enumerate(windows):
            if window.temperature:
                chosen[row] = _sample(logprobs[row], window)
        scores = logprobs.gather(1, chosen[:, None])[:, 0]
        limit = self._vocabulary.max_length
        for window, token, score in zip(windows, chosen.tolist(), scores.tolist(), strict=True):
            window.logprob += score
            if token != self._vocabulary.end:
                window.tokens.append(token)
            room = min(limit // 2, limit - len(self._prompt(window)))
            window.is_done = token == self._vocabulary.end or len(window.tokens) >= room

    def _tensor(self, integers: Sequence[Any]) -> Tensor:
        return torch.tensor(integers, dtype=torch.long, device=self._model.device)


def _sample(logprobs: Tensor, window: Window) -> int:
    """The draw depends on the window alone, and not on the others in its batch."""
    weights = (logprobs / max(window.temperature, _MIN_TEMPERATURE)).softmax(-1).cpu()
    generator = torch.Generator().manual_seed(hash((window.seed, len(window.tokens))))
    return int(torch.multinomial(weights, 1, generator=generator))
