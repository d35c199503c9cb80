"""A chat with one model, or with several side by side."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import gradio as gr

from xinf.client.async_transport import AsyncTransport
from xinf.web.playground import markup, transcript
from xinf.web.playground.connection import connect
from xinf.web.playground.conversation import Exchange, Settings, answer
from xinf.web.playground.events import listen
from xinf.web.playground.tab import model_picker

_IMAGE_TYPES = [".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp"]
_FRAME_SECONDS = 0.08
_DRAWN_CHARACTERS_PER_SECOND = 40_000  # each frame renders the whole reply, on the server's loop


class Chat:
    """Lays itself out, with a pane for each label."""

    def __init__(self, labels: Sequence[str], placeholder: markup.Html) -> None:
        self._replying: dict[str | None, asyncio.Task[None]] = {}  # by session
        self.pickers: list[gr.Dropdown] = []
        self._panes: list[gr.Chatbot] = []
        with gr.Row():
            with gr.Column(scale=4, min_width=320):
                with gr.Row():
                    for label in labels:
                        with gr.Column(min_width=280):
                            self.pickers.append(model_picker(label))
                            self._panes.append(_pane(placeholder, is_paired=len(labels) > 1))
                self._box = _message_box()
            with gr.Column(scale=1, min_width=260):
                new = gr.Button("New conversation", size="md")
                settings = _settings()
                in_turn = gr.Checkbox(
                    label="One model at a time",
                    info="For fair speeds, if they share a device.",
                    visible=len(labels) > 1,
                )
        self._histories = gr.JSON([[] for _ in labels], visible=False)
        inputs = [self._box, self._histories, in_turn, *self.pickers, *settings]
        shown = [self._histories, *self._panes]
        listen([self._box.submit], self._send, inputs, [self._box, new, *shown])
        listen([self._box.stop], self._stop)
        listen([new.click], self._clear, outputs=shown)

    async def _send(
        self, visit: gr.Request, message: Any, kept: Any, in_turn: bool, *values: Any
    ) -> AsyncIterator[Any]:
        images = [file["path"] for file in message["files"]]
        if not (images or message["text"].strip()):
            yield gr.skip()
            return
        models, rest = values[: len(self._panes)], values[len(self._panes) :]
        settings = Settings(**dict(zip(Settings.model_fields, rest, strict=True)))
        histories = [[Exchange(**each) for each in history] for history in kept]
        earlier = [[m for each in history for m in transcript.show(each)] for history in histories]
        latest = [Exchange(model=uid, question=message["text"], images=images) for uid in models]
        for history, exchange in zip(histories, latest, strict=True):
            history.append(exchange)

        def frame() -> list[Any]:
            panes = [old + transcript.show(new) for old, new in zip(earlier, latest, strict=True)]
            return [[[each.model_dump() for each in history] for history in histories], *panes]

        async with connect(visit) as api:
            replying = asyncio.create_task(_answer_all(api, histories, settings, in_turn))
            self._replying[visit.session_hash] = replying
            try:
                busy = gr.update(value=None, submit_btn=False, stop_btn="Stop")
                yield [busy, gr.update(interactive=False), *frame()]
                # Also while nothing arrives: Gradio notices only at a frame that its visitor left.
                while not (await asyncio.wait([replying], timeout=_pause(latest)))[0]:
                    yield [gr.skip(), gr.skip(), *frame()]
            finally:
                replying.cancel()
                self._replying.pop(visit.session_hash, None)
        if not replying.cancelled():
            replying.result()
        for exchange in latest:
            exchange.ending = exchange.ending or "abort"
        yield [gr.update(submit_btn="Send", stop_btn=False), gr.update(interactive=True), *frame()]

    async def _stop(self, visit: gr.Request) -> None:
        if replying := self._replying.get(visit.session_hash):
            replying.cancel()

    async def _clear(self) -> list[Any]:
        return [[[] for _ in self._panes], *([] for _ in self._panes)]


async def _answer_all(
    api: AsyncTransport, histories: Sequence[Sequence[Exchange]], settings: Settings, in_turn: bool
) -> None:
    async with asyncio.TaskGroup() as group:
        for history in histories:
            task = group.create_task(answer(api, history, settings))
            if in_turn:
                await task


def _pause(exchanges: Sequence[Exchange]) -> float:
    length = sum(len(each.answer) + len(each.reasoning) for each in exchanges)
    return max(_FRAME_SECONDS, length / _DRAWN_CHARACTERS_PER_SECOND)


def _pane(placeholder: markup.Html, is_paired: bool) -> gr.Chatbot:
    return gr.Chatbot(
        show_label=False,
        placeholder=placeholder,
        height=None,
        render_markdown=False,  # Gradio's would let HTML through, so `markup` does it
        latex_delimiters=[],
        buttons=[],
        feedback_options=None,
        elem_classes=["x-pane", "x-paired"] if is_paired else "x-pane",
    )


def _message_box() -> gr.MultimodalTextbox:
    return gr.MultimodalTextbox(
        label="Message",
        show_label=False,
        placeholder="Write a message",
        file_types=_IMAGE_TYPES,
        file_count="multiple",
        max_lines=8,
        max_plain_text_length=2**30,  # or a long paste would become a file
        submit_btn="Send",
        elem_classes="x-message",
    )


def _settings() -> list[Any]:
    """In the order of the fields of `Settings`."""
    controls: list[Any] = [
        gr.Textbox(label="System prompt", lines=3, max_lines=8, placeholder="None"),
        gr.Slider(0, 2, 0.7, step=0.05, label="Temperature", buttons=[]),
        gr.Slider(0, 1, 1, step=0.01, label="Top p", buttons=[]),
        gr.Number(1024, label="Max tokens", placeholder="Until the context is full"),
    ]
    with gr.Accordion("More settings", open=False, elem_classes="x-more"):
        return [
            *controls,
            gr.Slider(0.5, 2, 1, step=0.01, label="Repetition penalty", buttons=[]),
            gr.Textbox(label="Seed", placeholder="Random", max_lines=1),
            gr.Radio(
                ["auto", "on", "off"], value="auto", label="Reasoning", elem_classes="x-choice"
            ),
            gr.Radio(
                ["auto", "low", "high"], value="auto", label="Image detail", elem_classes="x-choice"
            ),
        ]
