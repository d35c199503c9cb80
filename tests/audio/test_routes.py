"""whisper-tiny on a live server, called as its clients call it."""

import difflib
import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import requests
import xinference_client

import xinf
from tests.audio.clips import ENGLISH, SPANISH, WHISPER, clip, encode, english, silence, words_in
from tests.servers import wait_until
from xinf.api.audio import srt, vtt
from xinf.model.audio.task import Segment
from xinf.protocol.audio import MAX_UPLOAD_BYTES

ROUTE = "/v1/audio/transcriptions"
SHORT = encode(english(1), "webm", "libopus", 48_000, live=True)


@pytest.fixture(scope="module")
def whisper(server):
    server.launch(WHISPER, model_uid="whisper", max_audio_seconds=400)
    yield server
    server.delete("/v1/models/whisper")


@pytest.fixture
def audio(whisper):
    with whisper.openai() as client:
        yield client.audio


def post(server, file=SHORT, **fields):
    return server.post(ROUTE, data={"model": "whisper", **fields}, files={"file": file})


def test_a_long_recording_is_transcribed_whole_with_its_times(audio):
    reply = audio.transcriptions.create(
        model="whisper",
        file=("report.opus", clip("english")),
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    assert (reply.language, reply.duration) == ("english", pytest.approx(72.94, abs=0.05))
    assert difflib.SequenceMatcher(None, words_in(ENGLISH), words_in(reply.text)).ratio() > 0.9
    assert "".join(segment.text for segment in reply.segments).strip() == reply.text
    assert [word.word for word in reply.words] == reply.text.split()
    starts = {words_in(word.word)[0]: word.start for word in reply.words}
    for word, time in {"morning": 0.5, "circus": 34.8, "mountains": 72.2}.items():
        assert starts[word] == pytest.approx(time, abs=1)
    for parts in (reply.segments, reply.words):
        times = [time for part in parts for time in (part.start, part.end)]
        assert times == sorted(times)
        assert times[-1] <= reply.duration


def test_the_five_formats_hold_the_same_sentences(audio):
    file = encode(english(5), "ipod", "aac", 44_100, "stereo")

    def ask(form):
        return audio.transcriptions.create(model="whisper", file=file, response_format=form)

    with ThreadPoolExecutor(5) as pool:
        brief, verbose, *plain = pool.map(ask, ["json", "verbose_json", "text", "srt", "vtt"])
    assert words_in(brief.text) == words_in(ENGLISH)[:12]
    assert brief.usage.seconds in (5, 6)
    assert (verbose.text, verbose.words) == (brief.text, None)
    (segment,) = verbose.segments
    end = f"00:00:{segment.end:06.3f}"
    assert plain == [
        f"{brief.text}\n",
        f"1\n00:00:00,000 --> {end.replace('.', ',')}\n{brief.text}\n\n",
        f"WEBVTT\n\n00:00:00.000 --> {end}\n{brief.text}\n\n",
    ]


def test_a_cue_cannot_be_broken_by_its_text():
    segments = [Segment(0, 3599.9996, 3723.5, " a --> <b>\n\n& c", (), 0, 0, 0, 0)]
    assert srt(segments) == "1\n01:00:00,000 --> 01:02:03,500\na -> <b> & c\n\n"
    assert vtt(segments).endswith("01:02:03.500\na --&gt; &lt;b&gt; &amp; c\n\n")


def test_a_translation_is_in_english(audio):
    reply = audio.translations.create(
        model="whisper", file=clip("spanish"), response_format="verbose_json", temperature=0.001
    )
    assert (reply.task, reply.language) == ("translate", "english")
    assert "good" in words_in(reply.text)
    assert "buenos" not in words_in(reply.text)


@pytest.mark.parametrize("client", [xinference_client.RESTfulClient, xinf.RESTfulClient])
def test_xinferences_calls_work(whisper, client):
    model = client(whisper.url).get_model("whisper")
    assert words_in(model.transcriptions(clip("spanish"))["text"]) == words_in(SPANISH)
    reply = model.translations(SHORT, "en", None, "verbose_json", 0, ["word"])
    assert [words_in(word["word"]) for word in reply["words"]] == [["good"], ["morning"]]


def test_bad_files_get_a_400_and_harm_no_other_request(audio):
    def ask(file):
        try:
            return words_in(audio.transcriptions.create(model="whisper", file=file).text)
        except openai.BadRequestError as error:
            return error.param

    too_long = encode(silence(401), "flac", "flac")
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(ask, [SHORT, b"", SHORT[:60], too_long, SHORT]))
    assert replies == [["good", "morning"], "file", "file", "file", ["good", "morning"]]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream": "true"}, "stream"),
        ({"include[]": "logprobs"}, "include"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy"),
        ({"language": "Klingon"}, "language"),
        ({"langauge": "en"}, "langauge"),
        ({"temperature": "nan"}, "temperature"),
        ({"temperature": ["0", "1"]}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"kwargs": '{"hotword": "xinf"}'}, "hotword"),
        ({"kwargs": "[1"}, "kwargs"),
        ({"model": ""}, "model"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(whisper, fields, param):
    reply = post(whisper, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_fields_that_ask_for_nothing_are_accepted(whisper):
    reply = post(whisper, stream="false", language="", chunking_strategy="auto", kwargs="{}")
    assert words_in(reply.json()["text"]) == ["good", "morning"]


def test_a_body_that_is_no_form_gets_a_400(server):
    assert "multipart/form-data" in server.post(ROUTE, {"model": "whisper"}).json()["detail"]
    for boundary in ("", "; boundary=x", f"; boundary={'x' * 999}"):
        headers = {"Content-Type": f"multipart/form-data{boundary}"}
        assert server.post(ROUTE, data=b"--x\r\nno header", headers=headers).status_code == 400


def test_a_large_upload_is_refused_before_it_is_sent(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        kind, size = "multipart/form-data; boundary=x", MAX_UPLOAD_BYTES + 1
        connection.request("POST", ROUTE, headers={"Content-Type": kind, "Content-Length": size})
        reply = connection.getresponse()
        assert reply.status == 413
        assert str(MAX_UPLOAD_BYTES) in json.load(reply)["detail"]


def test_a_client_that_leaves_stops_the_work(whisper):
    def count(metric, label=""):
        lines = re.findall(rf"^{metric}{{(.*)}} (\S+)$", whisper.get("/metrics").text, re.M)
        return sum(float(n) for labels, n in lines if '"whisper"' in labels and label in labels)

    files = {"file": encode(english(70).repeat(5))}  # 11 MB, which JSON routes would refuse
    form = requests.Request("POST", whisper.url, data={"model": "whisper"}, files=files).prepare()
    with closing(http.client.HTTPConnection("127.0.0.1", whisper.port)) as connection:
        wait_until(lambda: not count("xinf_requests_running"), "it is idle")
        connection.request("POST", ROUTE, form.body, form.headers)
        wait_until(lambda: count("xinf_requests_running"), "it is under way")
    wait_until(lambda: count("xinf_requests_total", "abort"), "it is aborted")
    wait_until(lambda: not count("xinf_requests_running"), "the model is idle")


def test_the_openapi_file_describes_the_form(server):
    for route in (ROUTE, "/v1/audio/translations"):
        operation = server.get("/openapi.json").json()["paths"][route]["post"]
        form = operation["requestBody"]["content"]["multipart/form-data"]["schema"]
        assert form["required"] == ["file", "model"]
        assert set(operation["responses"]) == {"200", "4XX"}
