"""Speech for the tests, and the means to put it into any container.

Both clips are synthesized, and were then compressed with `encode(samples, "ogg", "libopus")`:

    flite -voice rms -f english.txt -o english.wav             # Flite 2.2
    espeak-ng -v es -s 135 -w spanish.wav "$SPANISH"           # eSpeak NG 1.51
"""

import io
import re
from functools import cache
from pathlib import Path

import av
import numpy as np

HERE = Path(__file__).parent
RATE = 16_000
WHISPER = "openai/whisper-tiny"

ENGLISH = (HERE / "english.txt").read_text()
SPANISH = "Buenos días. Mi casa es muy grande y tiene un jardín. Muchas gracias, amigo."


def clip(name):
    return (HERE / f"{name}.opus").read_bytes()


@cache
def samples_of(name):
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(HERE / f"{name}.opus") as file:
        frames = [out for frame in file.decode(audio=0) for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def english(seconds):
    return samples_of("english")[: int(seconds * RATE)]


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.int16)


def encode(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", **more):
    """`video=True` adds pictures. With `live=True` the muxer cannot go back to write a length."""
    file = _Pipe() if more.get("live") else io.BytesIO()
    with av.open(file, "w", format=container) as output:
        if more.get("video"):
            pictures = output.add_stream("mpeg4", rate=1, width=32, height=32)
        if codec:
            track = output.add_stream(codec, rate=rate, layout=layout)
            track.bit_rate = more.get("bit_rate", 64_000)
        if more.get("video"):
            output.mux(pictures.encode(av.VideoFrame(32, 32, "yuv420p")) + pictures.encode(None))
        for start in range(0, len(samples) if codec else 0, RATE):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + RATE], "s16", "mono")
            frame.sample_rate, frame.pts = RATE, start
            output.mux(track.encode(frame))
        if codec:
            output.mux(track.encode(None))
    return file.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def words_in(text):
    return re.findall(r"\w+", text.lower())
