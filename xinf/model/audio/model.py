"""A loaded Whisper. Open requests take turns, a window each, and a turn's windows are a batch."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from xinf.errors import LaunchError
from xinf.model.audio.alignment import Aligner
from xinf.model.audio.network import Network, Window
from xinf.model.audio.recording import SAMPLE_RATE
from xinf.model.audio.task import Transcription
from xinf.model.audio.transcriber import Transcriber
from xinf.model.audio.vocabulary import Vocabulary
from xinf.model.info import ModelInfo

_STEP_SECONDS = 0.2  # a turn can take minutes on a CPU, so it is spread over steps


class WhisperModel:
    def __init__(
        self, folder: Path, device: str, dtype: str, batch_size: int, max_seconds: int
    ) -> None:
        model = _load(folder, dtype).to(device)
        processor = transformers.WhisperProcessor.from_pretrained(folder)
        self._vocabulary = Vocabulary(processor.tokenizer, model.config)
        self._network = Network(model, processor.feature_extractor, self._vocabulary)
        self._aligner = Aligner(model, self._vocabulary)
        self._batch_size = batch_size
        self._max_seconds = max_seconds
        self._turns = 0
        self._batch: dict[Transcriber, Window] = {}
        self._passes: Iterator[None] = iter(())
        summary = f"Whisper, {str(model.dtype).removeprefix('torch.')}"
        self.info = ModelInfo(("audio2text",), self._vocabulary.max_length, device, summary)

    def warm_up(self) -> None:
        window = Window(np.zeros(SAMPLE_RATE, np.int16), (), None, False, 0.0, 0)
        with torch.inference_mode():
            for _ in self._network.transcribe([window]):
                window.is_wanted = not window.tokens

    def prepare(self, task: Transcription) -> Transcriber:
        return Transcriber(task, self._vocabulary, self._aligner, self._max_seconds)

    def step(self, jobs: Sequence[Transcriber]) -> None:
        for job in self._batch.keys() - jobs:
            self._batch.pop(job).is_wanted = False
        try:
            if not self._batch:
                self._begin_turn(jobs)
            self._advance()
        except Exception:
            self._batch = {}  # a job moves on only past a whole window, so none loses text
            raise
        finally:
            if not self._batch:
                self._passes = iter(())  # which frees the KV cache

    def _begin_turn(self, jobs: Sequence[Transcriber]) -> None:
        self._turns += 1
        for job in sorted(jobs, key=lambda job: job.last_turn)[: self._batch_size]:
            job.last_turn = self._turns
            if window := job.next_window():
                self._batch[job] = window
        self._passes = self._network.transcribe(list(self._batch.values()))

    def _advance(self) -> None:
        deadline = time.monotonic() + _STEP_SECONDS
        for _ in self._passes:
            if done := [job for job, window in self._batch.items() if window.is_done]:
                for job in done:
                    job.accept(self._batch.pop(job))
                return  # so that a finished job is answered without waiting for its batch
            if time.monotonic() > deadline:
                return


def _load(folder: Path, dtype: str) -> Any:
    transformers.logging.disable_progress_bar()
    loaded: Any = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise LaunchError(
            f"The checkpoint lacks {len(missing)} of the tensors that Whisper needs to write text, "
            f"such as {missing[0]}. It is incomplete, or was made for another task."
        )
    return model.requires_grad_(False)
