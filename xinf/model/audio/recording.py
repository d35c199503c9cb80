"""Decodes an uploaded file to 16 kHz mono as it is needed, so that hours of it take no memory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from xinf.errors import InvalidRequestError

SAMPLE_RATE = 16_000

Samples = NDArray[np.int16]  # which, unlike floats, cannot be NaN

# FFmpeg also reads playlists and scripts, which name other files and URLs for it to open.
_CONTAINERS = "aac,ac3,aiff,amr,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_RATES = range(1_000, 768_001)  # outside these, resampling one packet can take gigabytes
_MAX_BAD_PACKETS = 8  # sound files have a few: a tag between MP3 frames, or a last one cut short


class Recording:
    """A cursor in a file's first audio track."""

    def __init__(self, file: bytes, max_seconds: int) -> None:
        if not file:
            raise _refusal("it is empty")
        with _opened(file) as container:
            _check_stated_length(container, max_seconds)
        self.position = 0  # in samples
        self._chunks = _decode(file, max_seconds)
        self._ahead: Samples = np.empty(0, np.int16)
        self._fault: InvalidRequestError | None = None
        if not len(self.peek(1)):
            raise _refusal("its audio track is empty, or cannot be decoded")

    def peek(self, count: int) -> Samples:
        """The next samples. There are fewer only at the end."""
        if self._fault:  # a generator that has raised would look like the end of the file
            raise self._fault
        chunks, size = [self._ahead], len(self._ahead)
        try:
            while size < count and (chunk := next(self._chunks, None)) is not None:
                chunks.append(chunk)
                size += len(chunk)
        except InvalidRequestError as fault:
            self._fault = fault
            raise
        self._ahead = np.concatenate(chunks)
        return self._ahead[:count]

    def skip(self, count: int) -> None:
        """Move past samples that `peek` has returned."""
        self._ahead = self._ahead[count:]
        self.position += count


@contextmanager
def _opened(file: bytes) -> Iterator[InputContainer]:
    only = {
        "format_whitelist": _CONTAINERS,
        "codec_whitelist": _audio_decoders(),  # or opening a video would decode its pictures
        "protocol_whitelist": "none",
    }
    try:
        container = av.open(BytesIO(file), "r", container_options=only, metadata_errors="ignore")
    except (av.FFmpegError, ValueError, OverflowError):  # the last two from a seek to nowhere
        raise _refusal(
            "it is damaged, or is not audio. Send WAV, MP3, M4A, WebM, OGG, FLAC or a video"
        ) from None
    with container:
        if not container.streams.audio:
            raise _refusal("it has no audio track")
        try:
            yield container
        except (av.FFmpegError, ValueError, OverflowError, IndexError) as error:
            raise _refusal(
                f"it is damaged, or cannot be decoded: {getattr(error, 'strerror', error)}"
            ) from None


@cache
def _audio_decoders() -> str:
    names = []
    for name in av.codecs_available:
        with suppress(ValueError):  # it only encodes
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _check_stated_length(container: InputContainer, max_seconds: int) -> None:
    """Adds up the packets, without decoding them. What a browser records has no total."""
    track = container.streams.audio[0]
    limit, length = int(max_seconds / (track.time_base or 1)), 0
    for packet in container.demux(track):
        length += packet.duration or 0
        if length > limit:
            raise _too_long(max_seconds)


def _decode(file: bytes, max_seconds: int) -> Iterator[Samples]:
    count = 0
    with _opened(file) as container:
        # Files that were joined end to end can change their form midway.
        for (rate, *_), frames in groupby(_frames(container), _form_of):
            if rate not in _RATES:
                raise _refusal(f"its sample rate, {rate} Hz, is not from 1 to 768 kHz")
            for chunk in _resampled(frames):
                count += len(chunk)
                if count > (max_seconds + 1) * SAMPLE_RATE:  # its packets understated it
                    raise _too_long(max_seconds)
                yield chunk


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    bad_packets = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            bad_packets += 1
            if bad_packets > _MAX_BAD_PACKETS:
                raise


def _form_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[Samples]:
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    for frame in chain(frames, [None]):  # `None` flushes it
        for output in resampler.resample(frame):
            yield output.to_ndarray()[0].astype(np.int16, copy=False)


def _too_long(max_seconds: int) -> InvalidRequestError:
    return _refusal(
        f"it is longer than the {max_seconds} seconds that the model's max_audio_seconds allows. "
        "Send it in parts"
    )


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"file: {problem}.", param="file")
