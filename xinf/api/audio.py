"""Speech to text, in OpenAI's five response formats."""

import html
from collections.abc import Sequence
from dataclasses import asdict
from math import ceil
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from xinf.api.access import Access, allow
from xinf.api.answers import answer
from xinf.api.forms import read_form, takes_form
from xinf.api.routing import GuardedRoute, body_limit
from xinf.model.audio.task import Segment, Transcript, Transcription
from xinf.protocol.audio import MAX_UPLOAD_BYTES, TranscriptionForm

_FORM = takes_form(TranscriptionForm)
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The text, in the `response_format` that was asked for.",
        "content": {"text/plain": {}, "text/vtt": {}},
    }
}

router = APIRouter(prefix="/v1/audio", route_class=GuardedRoute, responses=_REPLIES)


@router.post("/transcriptions", openapi_extra=_FORM)
@allow(Access.INFERENCE)
@body_limit(MAX_UPLOAD_BYTES)
async def create_transcription(request: Request) -> Response:
    """Write down a recording, in the language that is spoken."""
    return await _transcribe(request, translate=False)


@router.post("/translations", openapi_extra=_FORM)
@allow(Access.INFERENCE)
@body_limit(MAX_UPLOAD_BYTES)
async def create_translation(request: Request) -> Response:
    """Write down a recording in English."""
    return await _transcribe(request, translate=True)


async def _transcribe(request: Request, translate: bool) -> Response:
    form = await read_form(request, TranscriptionForm)
    task = Transcription(
        file=form.file,
        language=None if form.language == "auto" else form.language,
        prompt=form.prompt,
        temperature=form.temperature,
        translate=translate,
        time_words="word" in form.timestamp_granularities,
    )
    transcript = await answer(request, form.model, task, form.request_id)
    match form.response_format:
        case "json":
            return JSONResponse(_brief(transcript))
        case "verbose_json":
            return JSONResponse(_verbose(transcript, translate, form.timestamp_granularities))
        case "text":
            return PlainTextResponse(f"{transcript.text}\n")
        case "srt":
            return PlainTextResponse(srt(transcript.segments))
        case "vtt":
            return Response(vtt(transcript.segments), media_type="text/vtt")


def _brief(transcript: Transcript) -> dict[str, Any]:
    usage = {"type": "duration", "seconds": ceil(transcript.duration)}
    return {"text": transcript.text, "usage": usage}


def _verbose(transcript: Transcript, translate: bool, timed: Sequence[str]) -> dict[str, Any]:
    reply = {
        "task": "translate" if translate else "transcribe",
        "language": transcript.language,
        "duration": transcript.duration,
        **_brief(transcript),
    }
    if "segment" in timed:
        reply["segments"] = [
            {"id": n, **asdict(each)} for n, each in enumerate(transcript.segments)
        ]
    if "word" in timed:
        reply["words"] = [asdict(word) for word in transcript.words]
    return reply


def srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_period(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(segments, start=1)
    )


def vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_period(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"
        for segment in segments
    )


def _line(segment: Segment) -> str:
    """A blank line in a cue would end it."""
    return " ".join(segment.text.split())


def _period(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, millis = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{decimal_mark}{millis:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
