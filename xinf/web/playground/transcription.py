"""The tab that writes down a recording."""

from typing import Any

import gradio as gr

from xinf.client.async_restful import AsyncRESTfulAudioModelHandle
from xinf.client.async_transport import AsyncTransport
from xinf.client.calls import Json
from xinf.errors import InvalidRequestError
from xinf.web.playground import markup
from xinf.web.playground.form import Result, form
from xinf.web.playground.uploads import uploads


def transcription() -> list[gr.Dropdown]:
    advice = "Upload a recording, or speak into the microphone."
    return form("Transcribe", _fields, _transcribe, markup.empty("No transcript yet", advice))


def _fields() -> list[Any]:
    waves = gr.WaveformOptions(waveform_color="#a1a1aa", waveform_progress_color="#14b8a6")
    return [
        # The file goes to the API as it is. Any conversion by Gradio would need ffmpeg.
        gr.Audio(label="Recording", editable=False, buttons=[], waveform_options=waves),
        gr.Textbox(label="Language", placeholder="Detected if empty, or such as de", max_lines=1),
        gr.Checkbox(label="Translate into English"),
    ]


async def _transcribe(
    api: AsyncTransport, model: str, file: Json | None, language: str | None, translate: bool
) -> Result:
    if file is None:
        raise InvalidRequestError("Add a recording first.")
    handle = AsyncRESTfulAudioModelHandle(model, api)
    send = handle.translations if translate else handle.transcriptions
    audio = await uploads.read(file["path"])
    reply = await send(audio, (language or "").strip() or None, response_format="verbose_json")
    parts = [markup.heading("Transcript"), markup.text(reply["text"].strip() or "(No speech)")]
    if rows := [[_clock(each["start"]), each["text"].strip()] for each in reply["segments"]]:
        parts.append(markup.table("Segments", ["Start", "Text"], rows))
    return Result([reply["language"].title(), f"{_clock(reply['duration'])} of audio"], parts)


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
