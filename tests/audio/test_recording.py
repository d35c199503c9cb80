"""Files as recorders write them, and files that are not what they claim."""

import random
import socket
import struct

import numpy as np
import pytest

from tests.audio.clips import RATE, clip, encode, english, silence
from xinf.errors import InvalidRequestError
from xinf.model.audio.recording import Recording

FORMS = {
    "wav": ("wav", "pcm_s16le", 44_100, "stereo", {}),
    "wav from a pipe": ("wav", "pcm_s16le", 16_000, "mono", {"live": True}),
    "wav of floats": ("wav", "pcm_f32le", 96_000, "7.1", {}),
    "telephone": ("wav", "pcm_mulaw", 8_000, "mono", {}),
    "browser": ("webm", "libopus", 48_000, "mono", {"live": True}),
    "m4a": ("ipod", "aac", 44_100, "stereo", {}),
    "mp3": ("mp3", "libmp3lame", 22_050, "stereo", {}),
    "ogg": ("ogg", "libopus", 48_000, "stereo", {}),
    "flac": ("flac", "flac", 11_025, "mono", {}),
    "video": ("mp4", "aac", 48_000, "5.1", {"video": True}),
}


def in_form(name, samples):
    *arguments, more = FORMS[name]
    return encode(samples, *arguments, **more)


def decode(file, max_seconds=600):
    return Recording(file, max_seconds).peek(10**8)


def refusal(file, max_seconds=600):
    with pytest.raises(InvalidRequestError) as caught:
        decode(file, max_seconds)
    assert caught.value.param == "file"
    return caught.value.message


@pytest.mark.parametrize("name", FORMS)
def test_every_form_decodes_to_the_sound_that_went_in(name):
    sound = english(2).astype(float)
    heard = decode(in_form(name, english(2))).astype(float)
    assert len(heard) / RATE == pytest.approx(2, abs=0.1)
    delays = range(len(heard) - len(sound) + 50)  # an encoder may add one
    likeness = max(np.corrcoef(sound[:RATE], heard[d : d + RATE])[0, 1] for d in delays)
    assert likeness > 0.9


def test_the_samples_stand_for_what_browsers_and_phones_send():
    m4a = in_form("m4a", english(2))
    assert m4a.index(b"mdat") < m4a.index(b"moov")
    assert b"\x44\x89\x88" not in in_form("browser", english(2))[:400]  # Matroska's Duration


def test_files_joined_end_to_end_may_change_their_rate():
    parts = [encode(english(2), "mp3", "libmp3lame", rate) for rate in (44_100, 22_050)]
    assert len(decode(b"".join(parts))) / RATE == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("name", ["browser", "mp3", "wav", "flac"])
def test_a_recording_that_was_cut_off_is_read_as_far_as_it_goes(name):
    file = in_form(name, english(8))
    assert len(decode(file[: len(file) // 2 + 1])) / RATE == pytest.approx(4, abs=1)


def test_peeking_and_skipping_pass_each_sample_once():
    recording, pieces = Recording(encode(english(3)), 3), []
    while len(ahead := recording.peek(10_000)):
        pieces.append(ahead[:7_001])
        recording.skip(len(pieces[-1]))
    assert np.array_equal(np.concatenate(pieces), english(3))
    assert recording.position == 3 * RATE


@pytest.mark.parametrize("name", FORMS)
def test_a_long_file_is_refused_before_it_is_decoded(name):
    with pytest.raises(InvalidRequestError, match=r"the 2 seconds .* max_audio_seconds"):
        Recording(in_form(name, english(4)), max_seconds=2)


def test_what_holds_no_sound_is_refused_with_the_reason():
    assert "is empty" in refusal(b"")
    assert "is not audio" in refusal(b"Dear reader,\n" * 100)
    assert "is not audio" in refusal(in_form("m4a", english(2))[:4000])
    assert "no audio track" in refusal(encode(silence(0), "mp4", None, video=True))
    assert "track is empty" in refusal(encode(english(1))[: -2 * RATE])
    slow = encode(english(1)).replace(struct.pack("<I", RATE), struct.pack("<I", 1), 1)
    assert "sample rate, 1 Hz" in refusal(slow, max_seconds=10**6)


def test_damage_in_the_middle_is_not_taken_for_the_end():
    file = bytearray(in_form("m4a", english(8)))
    file[20_000:40_000] = random.Random(0).randbytes(20_000)
    recording = Recording(bytes(file), 600)
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="damaged"):
            recording.peek(8 * RATE)


def test_changed_bytes_bring_a_refusal_or_sound_and_nothing_else():
    chance, outcomes = random.Random(0), set()
    for whole in [in_form(name, english(0.5)) for name in FORMS] * 20:
        file = bytearray(whole)
        for _ in range(3):  # headers and indexes are at the two ends
            file[chance.randrange(-700, 300)] = chance.randrange(256)
        try:
            outcomes.add("sound" if len(decode(bytes(file))) else "nothing")
        except InvalidRequestError:
            outcomes.add("refusal")
    assert outcomes == {"sound", "refusal"}


def test_a_playlist_opens_no_file_and_no_url(tmp_path, monkeypatch):
    (tmp_path / "near.ogg").write_bytes(clip("spanish"))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/far.ogg"
        for target in ("near.ogg", f"file://{tmp_path}/near.ogg", url):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile {target}\n"):
                assert "is not audio" in refusal(playlist.encode())
        with pytest.raises(BlockingIOError):
            listener.accept()
