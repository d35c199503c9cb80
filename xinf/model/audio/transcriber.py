"""Takes one recording from its start to its end: chooses each window, and reads the result."""

import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xinf.errors import InvalidRequestError
from xinf.model.audio.alignment import Aligner
from xinf.model.audio.network import LATEST_START, TICK, WINDOW, Window
from xinf.model.audio.recording import SAMPLE_RATE, Recording, Samples
from xinf.model.audio.task import Segment, Transcript, Transcription, Word
from xinf.model.audio.vocabulary import Vocabulary
from xinf.model.tasks import Job

# From the Whisper paper, section 4.5.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6

_AUDIBLE = 16  # of 32,768, or -66 dB. Whisper makes words up for what is quieter.
_LEAD_IN = SAMPLE_RATE // 5  # of the silence before a sound, this much stays
_SHORTEST = SAMPLE_RATE // 10  # that can hold a word


@dataclass(frozen=True, slots=True)
class Span:
    """Text, and the samples of its window that it covers."""

    start: int
    end: int
    tokens: tuple[int, ...]


def split(tokens: Sequence[int], first_timestamp: int, length: int) -> tuple[list[Span], int]:
    """A window's spans, and how many of its `length` samples are dealt with.

    Whisper puts a timestamp on each side of a span. A last span that it opens and does not close
    runs past the window, so the next window starts there.
    """
    spans: list[Span] = []
    start, text = 0, list[int]()
    is_open = False
    for token in tokens:
        if token < first_timestamp:
            text.append(token)
            continue
        time = min((token - first_timestamp) * TICK, length)
        is_open = not text
        if text and start < length:  # what it hears in the padding is made up
            spans.append(Span(start, time, tuple(text)))
        start, text = time, []
    if is_open and spans:
        return spans, spans[-1].end
    return [Span(start, length, tuple(text))] if text and start < length else spans, length


class Transcriber(Job):
    def __init__(
        self, task: Transcription, vocabulary: Vocabulary, aligner: Aligner, max_seconds: int
    ) -> None:
        super().__init__()
        if task.translate and not vocabulary.is_multilingual:
            raise InvalidRequestError(
                "model: it knows only English, and cannot translate. Use a multilingual one.",
                param="model",
            )
        self.last_turn = 0
        self._task = task
        self._vocabulary = vocabulary
        self._aligner = aligner
        self._language = vocabulary.language_code(task.language) if task.language else None
        self._context = vocabulary.context(task.prompt)
        self._temperatures = (task.temperature,) if task.temperature else _TEMPERATURES
        self._recording = Recording(task.file, max_seconds)
        self._attempts: list[Window] = []  # at the audio that is next
        self._segments: list[Segment] = []
        self._words: list[Word] = []

    def next_window(self) -> Window | None:
        """`None` if it only skipped silence."""
        samples = self._recording.peek(WINDOW)
        if silence := _leading_silence(samples):
            self._move_on(silence)
            return None
        attempt = len(self._attempts)
        # A request with no temperature gets the same text each time, even if it takes retries.
        seed = random.getrandbits(32) if self._task.temperature else attempt
        temperature, translate = self._temperatures[attempt], self._task.translate
        return Window(samples, self._context, self._language, translate, temperature, seed)

    def accept(self, window: Window) -> None:
        """Move on, unless the text is poor and there is a higher temperature left to try."""
        self.completion_tokens += len(window.tokens)
        attempts = [*self._attempts, window]
        is_unsure = window.avg_logprob < _MIN_AVG_LOGPROB
        if is_unsure and window.no_speech_prob > _MAX_NO_SPEECH_PROB:
            length = len(window.samples)
        elif not (is_unsure or self._repeats(window)):
            length = self._keep(window)
        elif len(attempts) == len(self._temperatures):
            best = max(attempts, key=lambda each: (not self._repeats(each), each.avg_logprob))
            length = self._keep(best)
        else:
            self._attempts = attempts
            return
        self._attempts = []
        self.prompt_tokens += length // TICK
        self._move_on(length)

    def _move_on(self, length: int) -> None:
        self._recording.skip(length)
        if (rest := len(self._recording.peek(_SHORTEST))) < _SHORTEST:
            self._recording.skip(rest)
            self.result = self._transcript()

    def _keep(self, window: Window) -> int:
        """Add its text to the transcript, and return how many samples that deals with."""
        spans, length = split(window.tokens, self._vocabulary.first_timestamp, len(window.samples))
        spans = [span for span in spans if self._vocabulary.text(span.tokens).strip()]
        if spans:
            self._language = window.language
            if self._task.time_words:
                self._words += list(self._time_words(window, spans))
            self._segments += [self._segment(window, span) for span in spans]
        return length

    def _segment(self, window: Window, span: Span) -> Segment:
        return Segment(
            seek=self._recording.position * 100 // SAMPLE_RATE,
            start=self._seconds(span.start),
            end=self._seconds(span.end),
            text=self._vocabulary.text(span.tokens),
            tokens=span.tokens,
            temperature=window.temperature,
            avg_logprob=window.avg_logprob,
            compression_ratio=self._compression_ratio(window),
            no_speech_prob=window.no_speech_prob,
        )

    def _time_words(self, window: Window, spans: Sequence[Span]) -> Iterator[Word]:
        text = [token for span in spans for token in span.tokens]
        boundaries = self._aligner.boundaries(window, text, spans[-1].end)
        for span in spans:
            times = [self._seconds(min(max(each, span.start), span.end)) for each in boundaries]
            for word, start, end in self._vocabulary.words(span.tokens, self._written_language):
                yield Word(word, times[start], times[end])
            del boundaries[: len(span.tokens)]

    def _repeats(self, window: Window) -> bool:
        return self._compression_ratio(window) > _MAX_COMPRESSION_RATIO

    def _compression_ratio(self, window: Window) -> float:
        text = self._vocabulary.text(window.tokens).encode()
        return len(text) / len(zlib.compress(text))

    def _seconds(self, offset: int) -> float:
        return round((self._recording.position + offset) / SAMPLE_RATE, 3)

    @property
    def _written_language(self) -> str:
        return "en" if self._task.translate else self._language or "en"

    def _transcript(self) -> Transcript:
        language = self._vocabulary.language_name(self._written_language)
        return Transcript(language, self._seconds(0), tuple(self._segments), tuple(self._words))


def _leading_silence(samples: Samples) -> int:
    """How much to skip. Whisper can itself place the start of speech after a short silence."""
    is_audible = (samples > _AUDIBLE) | (samples < -_AUDIBLE)
    if not is_audible.any():
        return len(samples)
    first = int(np.argmax(is_audible))
    return first - _LEAD_IN if first > LATEST_START else 0
