"""Ties a Python function to the things in the page that start it."""

from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr


def listen(
    triggers: Sequence[Any],
    function: Callable[..., Any],
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
) -> None:
    """The function gets the browser's values as they are, and the API judges them.

    Gradio's own checks need a session on the server, which a restart would lose.
    """
    gr.on(
        list(triggers),
        function,
        list(inputs),
        list(outputs),
        preprocess=False,
        show_progress="hidden",
        api_visibility="undocumented",
    )
