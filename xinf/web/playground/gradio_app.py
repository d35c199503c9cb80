"""Builds Gradio's ASGI app with everything turned off that a shared server does not want."""

import asyncio
import os
import re
import sys
from pathlib import Path

import gradio as gr
from fastapi import FastAPI
from starlette.routing import Mount

from xinf.web.playground.layout import lay_out
from xinf.web.playground.site import PREFIX
from xinf.web.playground.theme import theme
from xinf.web.playground.uploads import MAX_FILE_BYTES, uploads

_MAX_EVENTS = 256  # running at once, for all visitors together
_MAX_SESSIONS = 64  # Gradio keeps each one's last inputs, which nothing here reads back


class GradioApp:
    """Make it in any thread. `start` is what the page needs to show it."""

    def __init__(self) -> None:
        _set_environment()
        with asyncio.Runner() as runner:  # or Gradio would open a loop here and never close it
            runner.run(self._build())

    async def _build(self) -> None:
        self._blocks = gr.Blocks(
            title="Playground · xinf", analytics_enabled=False, fill_width=True
        )
        with self._blocks:
            lay_out(self._blocks)
        self._blocks.max_threads = _MAX_EVENTS
        self._blocks.state_session_capacity = _MAX_SESSIONS
        self._blocks.queue(api_open=False, max_size=_MAX_EVENTS, default_concurrency_limit=None)
        parent = FastAPI(openapi_url=None)
        gr.mount_gradio_app(
            parent,
            self._blocks,
            PREFIX,
            theme=theme(),
            footer_links=[],
            max_file_size=MAX_FILE_BYTES,
            run_history=False,
            show_error=False,
            ssr_mode=False,
            enable_monitoring=False,
            pwa=False,
            mcp_server=False,
        )
        (self.app,) = (route.app for route in parent.routes if isinstance(route, Mount))
        self.start = {"config": self._blocks.config, **_entry_files()}

    def run(self) -> None:
        """Start its background tasks on the running loop. They end with that loop."""
        queue = self._blocks._queue
        # Gradio would wake the server's loop a thousand times a second, for good.
        queue.sleep_when_free = 0.025
        queue.progress_update_sleep_when_free = 60
        self._blocks.run_startup_events()  # type: ignore[no-untyped-call]
        self._sweeping = asyncio.create_task(uploads.keep_sweeping())


def _set_environment() -> None:
    """Some settings have no other way in, and those meant for another Gradio app must not apply."""
    for name in [name for name in os.environ if name.startswith("GRADIO_")]:
        del os.environ[name]
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_ANALYTICS_MAX_EVENTS"] = "1"
    os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(sys.maxsize)  # pandas, after each event
    os.environ["GRADIO_TEMP_DIR"] = str(uploads.folder)


def _entry_files() -> dict[str, str]:
    """Our page replaces Gradio's, which has inline scripts and links to other sites."""
    page = (Path(gr.__file__).parent / "templates/frontend/index.html").read_text()
    (script,) = re.findall(r'src="\./(assets/[^"]+\.js)"', page)
    (stylesheet,) = re.findall(r'href="\./(assets/[^"]+\.css)"', page)
    return {"script": script, "stylesheet": stylesheet}
