"""A tab that sends one request: its fields on one side, and the result on the other."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr

from xinf.errors import XinfError
from xinf.web.playground import markup
from xinf.web.playground.connection import connect
from xinf.web.playground.events import listen
from xinf.web.playground.tab import model_picker


@dataclass(frozen=True)
class Result:
    facts: Sequence[str]
    parts: Sequence[markup.Html]


def form(
    verb: str,
    fields: Callable[[], Sequence[Any]],
    send: Callable[..., Awaitable[Result]],
    placeholder: markup.Html,
) -> list[gr.Dropdown]:
    """`send` is given a transport, the model's uid and the value of each field."""
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            picker = model_picker()
            inputs = fields()
            button = gr.Button(verb, variant="primary", size="md")
        with gr.Column(scale=3, min_width=300):
            output = gr.HTML(placeholder, elem_classes="x-result")

    async def submit(visit: gr.Request, model: str, *values: Any) -> AsyncIterator[markup.Html]:
        yield markup.waiting("Waiting for the model")
        try:
            async with connect(visit) as api:
                started = time.perf_counter()
                result = await send(api, model, *values)
        except XinfError as error:
            yield markup.problem(error.message)
        else:
            took = markup.duration(time.perf_counter() - started)
            yield markup.join(*result.parts, markup.facts(model, *result.facts, took))

    listen([button.click], submit, [picker, *inputs], [output])
    return [picker]
