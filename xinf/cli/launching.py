"""Follow a launch from the terminal: show its progress, and cancel it on Ctrl-C."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from xinf.cli import files, terminal
from xinf.client import RESTfulClient
from xinf.client.endpoint import UNREACHABLE, Endpoint
from xinf.errors import LaunchError, NotFoundError, UnavailableError
from xinf.protocol.management import LaunchProgress

POLL_S = 0.1
SERVER_START_S = 15

# The download's line needs its width for the bar and the bytes.
TITLES = {"pending": "Preparing {uid}", "downloading": "Downloading", "loading": "Loading {uid}"}


def is_up(client: RESTfulClient) -> bool:
    try:
        client.list_models()
    except UnavailableError as error:
        if error.code == UNREACHABLE:
            return False
        raise
    return True


def wait_for_local_server(client: RESTfulClient) -> None:
    """Give a server on this machine time to start, as in `xinf serve & xinf launch ...`."""
    if not _is_local(client) or is_up(client):
        return
    deadline = time.monotonic() + SERVER_START_S
    with Console(stderr=True).status("Waiting for the server to start"):
        while not is_up(client) and time.monotonic() < deadline:
            time.sleep(POLL_S)


def launch(client: RESTfulClient, fields: Mapping[str, Any]) -> str:
    """Launch a model and return its uid once it is ready."""
    uid = client.launch_model(**for_server(client, fields), wait_ready=False)
    try:
        with _display(uid) as show:
            for progress in _follow(client, uid):
                show(progress)
    except KeyboardInterrupt:
        # Terminating also ends a launch that finished just now, which cancelling would refuse.
        with suppress(NotFoundError):
            client.terminate_model(uid)
        terminal.note(f"Cancelled the launch of {uid}.")
        raise
    return uid


def for_server(client: RESTfulClient, fields: Mapping[str, Any]) -> dict[str, Any]:
    """With absolute paths if the server is local, since its working directory is its own."""
    return files.with_whole_paths(fields, Path()) if _is_local(client) else dict(fields)


def _is_local(client: RESTfulClient) -> bool:
    return Endpoint.parse(client.base_url).is_local


def _follow(client: RESTfulClient, uid: str) -> Iterator[LaunchProgress]:
    """Each reading until the model is ready. Names the engine once the launch has a place."""
    has_named_engine = False
    while True:
        progress = LaunchProgress.model_validate(client.get_launch_model_progress(uid))
        if progress.stage == "failed":
            raise LaunchError(progress.error or f"{uid} failed to launch. See the server's log.")
        if progress.model_engine and progress.stage != "pending" and not has_named_engine:
            terminal.note(f"Engine: {progress.model_engine}. {progress.engine_reason}")
            has_named_engine = True
        if progress.stage == "ready":
            return
        yield progress
        time.sleep(POLL_S)


@contextmanager
def _display(uid: str) -> Iterator[Callable[[LaunchProgress], None]]:
    """A live bar on a terminal. In a log, one line as each slow stage begins."""
    console = Console(stderr=True)
    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[size]}"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_interactive,
    )
    stage = "pending"

    def show(progress: LaunchProgress) -> None:
        nonlocal stage
        title = terminal.printable(TITLES[progress.stage].format(uid=uid))
        if progress.stage != stage or not bar.tasks:
            stage = progress.stage
            for finished in bar.task_ids:
                bar.remove_task(finished)
            bar.add_task(title, total=None, size="")
            if bar.disable and stage != "pending":
                terminal.note(title)
        if stage == "downloading" and progress.bytes_total:
            done, total = progress.bytes_done, progress.bytes_total
            size = f"{decimal(done)} of {decimal(total)}"
            bar.update(bar.task_ids[0], completed=done, total=total, size=size)

    with bar:
        yield show
