"""What the API asks of a speech model, and what it gets back. Times are in seconds."""

from dataclasses import dataclass, field

from xinf.model.tasks import Task


@dataclass(frozen=True, slots=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Segment:
    """About a sentence. The fields are OpenAI's, and the last four describe its whole window."""

    seek: int  # where its window starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: tuple[int, ...]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True, slots=True)
class Transcript:
    language: str  # of the text, by its English name
    duration: float
    segments: tuple[Segment, ...]
    words: tuple[Word, ...] = ()

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


@dataclass(frozen=True)
class Transcription(Task[Transcript]):
    kind = "audio"

    file: bytes = field(repr=False)
    language: str | None = None  # that is spoken
    prompt: str = ""
    temperature: float = 0.0
    translate: bool = False  # into English
    time_words: bool = False

    @property
    def num_bytes(self) -> int:
        return len(self.file)
